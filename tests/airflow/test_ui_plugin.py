"""The plugin registers once, whether the package was installed or copied into plugins/."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.airflow_home import AirflowHome
from tests.support.machine import ROOT

PROBE = """
import json, sys
from airflow import plugins_manager

found = [plugin for plugin in plugins_manager.get_plugin_info() if plugin["name"] == "llm_batch"]
print(json.dumps({
    "sources": [str(plugin["source"]) for plugin in found],
    "hrefs": [view["href"] for plugin in found for view in plugin["external_views"]],
    "errors": plugins_manager.get_import_errors(),
    "package": sys.modules["airflow_llm_batch"].__file__,
    "heavy": sorted({"pyarrow", "duckdb", "airflow_llm_batch.airflow.report_app"} & set(sys.modules)),
}))
"""


@pytest.fixture
def home(tmp_path):
    home = AirflowHome(tmp_path / "airflow", settings={"AIRFLOW__API__BASE_URL": "http://127.0.0.1:8080/team/airflow/"})
    shutil.copytree(ROOT / "plugins", home.folder / "plugins")
    return home


def probe(home, *flags):
    done = subprocess.run([sys.executable, *flags, "-c", PROBE], env=home.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["errors"] == {}
    assert found["heavy"] == []
    assert found["hrefs"] == ["/team/airflow/llm-batch/dags/{DAG_ID}/runs/{RUN_ID}"]
    return found


def test_an_installed_package_registers_through_its_entry_point_alone(home):
    (source,) = probe(home)["sources"]
    assert source.startswith("airflow-provider-llm-batch==")


def test_a_copied_package_registers_through_the_plugins_folder(home, tmp_path):
    copy = home.folder / "plugins" / "airflow_llm_batch"
    shutil.copytree(ROOT / "src" / "airflow_llm_batch", copy)
    (others := tmp_path / "site-packages").mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "llm_batch" not in entry.name:
            (others / entry.name).symlink_to(entry)
    home.environment["PYTHONPATH"] = str(others)
    del home.environment["AIRFLOW__CORE__HOSTNAME_CALLABLE"]
    found = probe(home, "-S", "-P")
    assert found["sources"] == ["$PLUGINS_FOLDER/llm_batch_report.py"]
    assert Path(found["package"]).parent == copy
