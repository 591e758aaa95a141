import json
from dataclasses import dataclass

import pytest

from airflow_llm_batch.cli import main
from tests.support.http_stub import completion, stub
from tests.support.simulator import simulator  # noqa: F401


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # loading a file adds its folder, and this puts the path back


@pytest.fixture
def command(capsys):
    """Run `llm-batch` in this process, and check its exit code."""

    def run(*words, code=0):
        outcome = Outcome(main([str(word) for word in words]), *capsys.readouterr())
        assert outcome.code == code, outcome.err
        return outcome

    return run


@pytest.fixture
def server():
    """A model server whose `answer` is a function of the prompt. `flags` point a command at it."""
    with stub(lambda call: completion(running.answer(call.body["messages"][-1]["content"]))) as running:
        running.answer = lambda prompt: f"echo: {prompt}"
        running.flags = ["--backend", "openai", "--model", "m", "--url", running.url]
        yield running
