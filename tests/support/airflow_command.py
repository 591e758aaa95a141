"""The `airflow` command in a home of its own.

For the fixture: `from tests.support.airflow_command import home  # noqa: F401`.
"""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import duckdb
import pytest

from scripts.airflow_home import AirflowHome


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    made = AirflowHome(tmp_path_factory.mktemp("home") / "airflow")
    made.migrate()
    return made


@dataclass
class Outcome:
    output: str
    states: dict
    """Each task's state, and how many tries it took."""
    xcoms: dict


def dags_test(home, dag_id, *arguments, exit_code=0, **variables):
    """Run `airflow dags test` with these extra environment variables."""
    log = home.folder / f"{dag_id}.log"
    with log.open("w") as file:
        ended = home.run("dags", "test", dag_id, *arguments, env={**home.environment, **variables}, stdout=file)
    output = log.read_text(errors="replace")
    assert ended.returncode == exit_code, f"The end of {log}:\n{output[-12_000:]}"
    latest = "dag_id = ?1 AND run_id = (SELECT run_id FROM dag_run WHERE dag_id = ?1 ORDER BY id DESC LIMIT 1)"
    with closing(sqlite3.connect(home.folder / "airflow.db")) as database:
        states = database.execute(f"SELECT task_id, state, try_number FROM task_instance WHERE {latest}", [dag_id])
        xcoms = database.execute(f"SELECT task_id, key, value FROM xcom WHERE {latest}", [dag_id])
        return Outcome(
            output,
            {task: (state, tries) for task, state, tries in states},
            {(task, key): json.loads(value) if isinstance(value, str) else value for task, key, value in xcoms},
        )


def query(folder, statement):
    with duckdb.connect(folder / "warehouse.duckdb", read_only=True) as database:
        return database.execute(statement).fetchall()
