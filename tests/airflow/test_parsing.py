"""What a DAG's author and Airflow's DAG processor meet, before anything runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.airflow_home import AirflowHome
from tests.support.machine import ROOT

# Every module that the provider itself brings in is loaded after the hook is set.
PARSE = """
import json, runpy, sys
from pathlib import Path
from airflow.sdk import DAG

DAG("warm_up")
root, touched = Path(sys.argv[1]), []

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "sqlite3.connect"):
        touched.append(event)
    elif event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith(tuple(sys.argv[2:])):
        touched.append(str(arguments[0]))

sys.addaudithook(watch)
sys.path.insert(0, str(root / "dags"))
for file in root.glob("dags/*.py"):
    runpy.run_path(file)
print(json.dumps({"touched": touched, "modules": sorted(sys.modules)}))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return AirflowHome(tmp_path_factory.mktemp("home"))


def python(home, *arguments):
    ended = subprocess.run([sys.executable, *arguments], env=home.environment, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_airflow_lists_the_provider(home):
    assert "airflow-provider-llm-batch" in home.run("providers", "list", "--output", "plain").stdout


def test_parsing_the_examples_does_no_io_and_imports_nothing_heavy(home):
    watched = [ROOT / "include", home.folder / "llm-batch"]
    found = json.loads(python(home, "-c", PARSE, ROOT, *watched).splitlines()[-1])

    assert {"airflow_llm_batch.airflow.group", "airflow_llm_batch.backends.ray_serve.backend"} <= {*found["modules"]}
    assert found["touched"] == []
    heavy = {"boto3", "botocore", "duckdb", "numpy", "pandas", "pyarrow", "ray", "s3fs", "torch", "transformers"}
    assert heavy & {*found["modules"]} == set()


def test_authoring(home):
    """Importing Airflow takes over a process's logging, so the tests that must do so run in one of their own."""
    python(home, "-m", "pytest", "-q", Path(__file__).with_name("authoring.py"))
