from dataclasses import replace
from pathlib import Path

import pytest

from airflow_llm_batch.domain.errors import ConfigError
from airflow_llm_batch.prompts.context import fill
from airflow_llm_batch.prompts.spec import Prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_prompt_file_is_read_late_and_gives_the_clean_text(tmp_path, encoding, end):
    prompt = replace(Prompt.from_file(str(tmp_path / "p.txt"), max_tokens=9), variables={"a": 1})
    (tmp_path / "p.txt").write_bytes(f"Café{end}{{{{ text }}}}{end}".encode(encoding))
    assert prompt._loaded() == Prompt("Café\n{{ text }}\n", max_tokens=9, variables={"a": 1})


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b" ", "is empty"), (b"caf\xe9", "UTF-8")])
def test_an_unusable_prompt_file_is_refused_by_name(tmp_path, content, cause):
    if content:
        (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"p\.txt.*{cause}"):
        Prompt.from_file(tmp_path / "p.txt")._loaded()


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 0}, {"temperature": -1}, {"examples": ("a", "b")}, {"documents": ["a"]}, {"variables": "a"}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=rf"Prompt\({next(iter(options))}=\)"):
        Prompt("{{ text }}", **options)


def test_fill_renders_nested_strings_once():
    value = {"a": ["dt={{ ds }}\n", 7], "b": Path("{{ ds }}/x"), "c": "{{ note }}"}
    filled = fill(value, {"ds": "2026-03-01", "note": "{{ ds }}"}, "the variables")
    assert filled == {"a": ["dt=2026-03-01\n", 7], "b": "2026-03-01/x", "c": "{{ ds }}"}


@pytest.mark.parametrize(("source", "cause"), [("{{ ds }}", "'ds'.*context="), ("{{ ''.__class__ }}", "unsafe")])
def test_fill_says_what_it_cannot_render(source, cause):
    with pytest.raises(ConfigError, match=f"the corpus URI.*{cause}"):
        fill(source, None, "the corpus URI")
