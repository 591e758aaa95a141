"""An Airflow installation in a folder of its own, which shares no setting, credential or port with the user's."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

NO_AWS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    # Until it is pointed at the simulator, a client fails here and never leaves the machine.
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}


def loopback() -> str:
    """The name by which Airflow's services know this machine."""
    return "127.0.0.1"


class AirflowHome:
    """`environment` is that of every command, and may be changed between them."""

    def __init__(self, folder: Path, *, dags: Path = ROOT / "dags", settings: Mapping[str, str] | None = None) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "_AIRFLOW", "AWS_"))}
        # Each task is a new process, and would spend most of its time compiling the same modules.
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        self.environment = {
            **inherited,
            **NO_AWS,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            "PYTHONPATH": str(ROOT),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AIRFLOW_HOME": str(self.folder),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": f"{__name__}.loopback",
            "AIRFLOW__API_AUTH__JWT_SECRET": self._secret(),
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            **(settings or {}),
        }

    def command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "airflow", *arguments]

    def run(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run an `airflow` command. Unless `stdout=` says otherwise, all that it prints is in the result's `stdout`."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": self.environment, **options}
        return subprocess.run(self.command(*arguments), cwd=self.folder, text=True, errors="replace", **options)

    def migrate(self) -> None:
        """Create the database, or upgrade it if Airflow has changed since."""
        stamp = self.folder / f"migrated-{version('apache-airflow-core')}"
        if not stamp.exists():
            done = self.run("db", "migrate")
            if done.returncode:
                raise RuntimeError(f"airflow db migrate failed:\n{done.stdout}")
            stamp.touch()

    def _secret(self) -> str:
        path = self.folder / "jwt-secret"
        if not path.exists():
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(64))
        return path.read_text()
