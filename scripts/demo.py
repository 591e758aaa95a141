"""`make demo`: run dags/demo.py under `airflow dags test`, and show what it loaded. All state is under .demo/."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import duckdb
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from scripts.airflow_home import ROOT, AirflowHome
from scripts.services import simulator

LLM, CLASSIFIER = "google/flan-t5-base", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BACKENDS = {
    "local": f"{LLM}, on this machine",
    "bedrock": f"a simulated Bedrock, where {LLM} plays the model and no real money is spent",
    "sagemaker": f"a simulated SageMaker, which serves {CLASSIFIER} and spends no real money",
}
SHOWN_ROWS = 12

_FORMAT = "%(levelname)s|%(name)s|%(message)s"
_RECORD = re.compile(r"(debug|info|warning|error|critical)\|([^|]*)\|(.*)", re.IGNORECASE)
_TASK_START = re.compile(r"\[DAG TEST\] starting task_id=classify\.(\w+)")

console = Console(highlight=False, markup=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="local")
    parser.add_argument("--folder", type=Path, default=ROOT / ".demo", help="where to keep all state")
    arguments = parser.parse_args()
    dag, folder = f"demo_{arguments.backend}", arguments.folder.resolve()
    home = AirflowHome(folder / "airflow", settings={"AIRFLOW__LOGGING__LOG_FORMAT": _FORMAT})
    home.environment |= {"LLM_BATCH_FOLDER": str(folder), "PYTHONUNBUFFERED": "1"}
    log = folder / f"{dag}.log"

    console.print(f"Classifying support messages with {BACKENDS[arguments.backend]}.", style="bold")
    console.print("The first run sets up Airflow and downloads the model.", style="dim")
    with ExitStack() as stack:
        if arguments.backend != "local":
            stack.enter_context(simulator(home, "--model", LLM, "--sagemaker-model", f"sentiment={CLASSIFIER}"))
        home.migrate()
        console.print(f"\n$ airflow dags test {dag}    (full log: {_short(str(log))})", style="bold", soft_wrap=True)
        summary = _run(home, dag, log)
    if summary is None:
        console.print(f"\nThe DAG failed. Its full log is {log}.", style="bold red")
        return 1
    _show(folder / "warehouse.duckdb", dag)
    console.print(_short(summary), soft_wrap=True)
    return 0


def _run(home: AirflowHome, dag: str, log: Path) -> str | None:
    """The summary that the DAG logged, or None if it failed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(home.command("dags", "test", dag), env=home.environment, **options) as process:
        with log.open("w", buffering=1) as file:
            summary = _follow(line for line in process.stdout if file.write(line))
        return None if process.wait() else summary


def _follow(lines: Iterable[str]) -> str:
    """Of all that Airflow prints, show each task's own news. Returns the summary."""
    task, logger, last, summary = "", "", "", []
    for line in lines:
        text = line.rstrip()
        if record := _RECORD.match(text):
            level, logger, text = record.groups()
            if start := _TASK_START.search(text):
                task = start[1]
            if level.lower() == "error" and "airflow_llm_batch" in logger:
                console.print(f"  {task:<8}{text}", style="red", soft_wrap=True)
                continue
        if logger == "airflow_llm_batch.steps.collect.step":
            summary.append(text)
            news = bool(record)
        elif logger == "airflow_llm_batch.steps.shard.step":
            news = "distinct requests" in text or text.startswith("Expected cost")
        else:
            news = bool(record) and logger.startswith("airflow_llm_batch.steps.")
        if news and text != last:
            console.print(Text.assemble((f"  {task:<8}", "cyan"), _short(text)), soft_wrap=True)
            last = text
    return "\n".join(summary)


def _show(database: Path, name: str) -> None:
    with duckdb.connect(database, read_only=True) as connection:
        rows = connection.execute(f"SELECT id, text, answer FROM {name} ORDER BY id LIMIT {SHOWN_ROWS}").fetchall()
        counts = connection.execute(f"SELECT answer, count(*) FROM {name} GROUP BY 1 ORDER BY 2 DESC, 1").fetchall()
    text = Column("text", no_wrap=True, overflow="ellipsis", max_width=max(20, console.width - 40))
    table = Table(Column("id", justify="right"), text, Column("answer", style="green"), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(" ".join(str(value).split())) for value in row))
    console.print(f"\nThe table {name} in {_short(str(database))} begins:", style="bold", soft_wrap=True)
    console.print(table)
    console.print("Answers: " + ", ".join(f"{answer} ({count})" for answer, count in counts) + ".")


def _short(text: str) -> str:
    return re.sub(r"arn:aws:\S+/", "", text.replace(f"{ROOT}/", ""))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("\nStopped. Run it again to go on from here.")
    except RuntimeError as error:
        sys.exit(str(error))
