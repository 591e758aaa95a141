"""The command as a process: on a terminal, in a pipe, and interrupted."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from tests.cli.files import ASK, STORE, rows_file, script
from tests.support.batches import HAIKU
from tests.support.machine import wait_for
from tests.support.simulator import ROLE

COMMAND = [sys.executable, "-m", "airflow_llm_batch.cli"]
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[bold]b[/nope] :smile:"
OWN_ESCAPES = re.compile(r"\x1b\[([0-9;]*m|\?25[lh]|2K|1A)")


def on_a_terminal(*words, typed=""):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, *words], stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        os.write(ours, typed.encode())
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while block := os.read(ours, 65536):
                shown += block
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def assert_harmless(shown):
    assert r"\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[bold]b[/nope] :smile:" in shown
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", shown)


def test_a_terminal_gets_a_bar_and_no_escape_from_a_model(server):
    server.answer = lambda prompt: HOSTILE
    shown = on_a_terminal("run", rows_file(3), *ASK, *server.flags)
    assert "━" in shown
    assert "new requests done" not in shown
    assert_harmless(OWN_ESCAPES.sub("", shown).replace("\r", ""))


@pytest.mark.parametrize(("typed", "removed"), [("\n", False), ("y\n", True)])
def test_prune_asks_on_a_terminal(command, server, typed, removed):
    command("run", rows_file(1), *ASK, *server.flags)
    assert "[y/N]" in on_a_terminal("prune", "--older-than=0", "--keep-runs=0", typed=typed)
    assert (os.listdir(".llm-batch/runs") == []) is removed


def test_no_command_passes_on_an_escape_or_reads_markup(command, server):
    server.answer = lambda prompt: HOSTILE
    rows = rows_file([{"id": HOSTILE, "text": HOSTILE, HOSTILE: 1}])
    flags = [*ASK, "--key", "id", "--keep", HOSTILE, *server.flags, "--model", HOSTILE]
    for words in (["plan", rows, *flags], ["run", rows, *flags], ["status"], ["explain", HOSTILE]):
        assert_harmless(command(*words).out)
        assert re.fullmatch("[ -~\n]+", command(*words, "--json").out)
    assert command("explain", HOSTILE, "--json").json["raw"] == HOSTILE
    assert_harmless(command("status", "store", HOSTILE, code=2).err)
    assert_harmless(command("status", HOSTILE, code=2).err)


def test_help_imports_no_library():
    code = "import sys, runpy\ntry: runpy.run_module('airflow_llm_batch.cli')\nfinally: print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code, "run", "--help"], capture_output=True, text=True, check=True)
    assert "--labels" in words.stdout
    assert not {"airflow", "boto3", "duckdb", "jinja2", "numpy", "pyarrow", "rich"} & set(words.stdout.split())


def test_a_dag_file_brings_none_of_airflows_logging(simulator, tmp_path):
    script(
        "from airflow.sdk import DAG\nfrom airflow_llm_batch import BatchTaskGroup\n"
        f"batch = Batch(Corpus({rows_file(3)!r}), prompt='{{{{ text }}}}', store={STORE!r},"
        f" backend=Bedrock({HAIKU!r}, role_arn={ROLE!r}))\n"
        "with DAG('d'):\n    BatchTaskGroup('g', batch=batch)\n"
    )
    environment = {**os.environ, "AIRFLOW_HOME": str(tmp_path / "airflow")}
    ended = subprocess.run([*COMMAND, "plan", "job.py", "--json"], capture_output=True, text=True, env=environment)
    assert json.loads(ended.stdout)["rows"] == 3
    assert "botocore" not in ended.stderr


def test_a_closed_pipe_ends_the_command_quietly(command, server):
    command("run", rows_file(1), *ASK, *server.flags)
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*COMMAND, "status"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_answers(command, server, number):
    go_on = threading.Event()
    server.answer = lambda prompt: "fine" if len(server.posts) <= 5 or go_on.wait(60) else None
    line = ["run", rows_file(2000), *ASK, *server.flags, "--set", "concurrency=1", "--no-pilot"]
    default_sigint = ["env", "--default-signal=INT"] if sys.platform == "linux" else []
    with subprocess.Popen([*default_sigint, *COMMAND, *line], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(server.posts) > 5, "the sixth request")
        process.send_signal(number)
        go_on.set()
        said = process.stderr.read()
    assert process.returncode == 130
    assert "Interrupted" in said
    assert "Traceback" not in said
    assert 5 <= command("plan", *line[1:], "--json").json["answered"] < 2000
