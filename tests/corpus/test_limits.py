"""Input past the stated limits, tried in a process that watches its own memory and has capped processor time."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.support.corpora import saved
from tests.support.machine import ROOT

MIB = pa.compress(b"x" * 2**20, "zstd", asbytes=True)
SCRIPT = """
import json, resource, sys
from airflow_llm_batch.domain.errors import LLMBatchError
from tests.support.corpora import read_all

resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
outcomes = {}
for name, (path, template) in json.load(sys.stdin).items():
    try:
        got = read_all(path, template)
        outcomes[name] = repr([got.texts, got.errors, [(reject.line, reject.error) for reject in got.rejects]])[:2000]
    except LLMBatchError as error:
        outcomes[name] = str(error)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
json.dump({**outcomes, "peak_mb": int(peak.split()[1]) / 1000}, sys.stdout)
"""


def packed(before, mebibytes, after):
    start, end = (pa.compress(text.encode(), "zstd", asbytes=True) for text in (before, after))
    return start + MIB * mebibytes + end


FILES = {
    "long.jsonl": (packed('{"text": "', 33, '"}\n{"text": "b"}'), "[['b'], [None], [(1, 'The row is longer than"),
    "long.csv": (packed("id,text\n1,", 33, "\n2,b"), "[['b'], [None], [(2, 'The row is longer than"),
    "long.json": (packed('[{"text": "', 2000, '"}]'), "longer than the limit of 32 MiB"),
    "endless.jsonl": (packed('{"text": "', 20_000, '"}'), "has a line of over 256 MiB"),
    "large.jsonl": (packed('{"text": "', 17, '"}\n{"text": "b"}'), "[[None, 'b'], ['The prompt is larger than"),
    "deep.json": (b'[{"text": ' + b"[" * 10**6, "limit of 64 levels"),
    "quotes.csv": (b"id,text\n" + (b"x" * 1000 + b'","b\n') * 2000, "Corpus(quoted=False)"),
}
TOO_LARGE = "larger than the limit of 16 MiB"
TEMPLATES = {
    "{{ text * 10**10 }}": TOO_LARGE,
    "{{ [text] * 10**10 }}": TOO_LARGE,
    "{{ text }}{{ 10 ** (10 ** 10) }}": TOO_LARGE,
    "{{ text | center(10**10) }}": TOO_LARGE,
    "{{ text.ljust(10**10) }}": TOO_LARGE,
    "{{ (text * 10**6) | replace('a', text * 10**6) }}": TOO_LARGE,
    "{{ (text * 10**6).join(text * 10**6) }}": TOO_LARGE,
    "{{ text | batch(10**10, 'x') | list }}": TOO_LARGE,
    "{{ text | slice(10**10) | list }}": TOO_LARGE,
    "{% set text = text ~ text %}" * 40 + "{{ text }}": TOO_LARGE,
    "{% set text = text + text %}" * 40 + "{{ text }}": TOO_LARGE,
    "{% set text = text * 1000 %}" + "{% set text = [text, text] %}" * 40 + "{{ text }}": TOO_LARGE,
    "{% for n in range(99999) %}{{ text * 99999 }}{% endfor %}": TOO_LARGE,
    "{{ text }}{{ range(99999) | map('center', 10**7) | list | length }}": "256 MiB of text",
    "{% set all %}{% for n in range(99999) %}{{ text * 10**7 }}{% endfor %}{% endset %}": "256 MiB of text",
    "{{ '%9999999999s' % text }}": "below a million",
    "{{ '{:9999999999}'.format(text) }}": "below a million",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ text }}": "1,000,000 loop",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}{{ text }}": "RecursionError",
    "{{ " + "(" * 5000 + "text" + ")" * 5000 + " }}": "nested too deeply",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the caps need Linux")
    folder = tmp_path_factory.mktemp("limits")
    cases = {name: (str(saved(folder / name, content)), "{{ text }}") for name, (content, _) in FILES.items()}
    cases |= {template: (str(saved(folder / "a.csv", "text\na\n")), template) for template in TEMPLATES}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", SCRIPT], input=json.dumps(cases).encode(), cwd=ROOT)
    )


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_with_that_limit(outcomes, name):
    assert FILES[name][1] in outcomes[name]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template[:45])
def test_a_template_past_a_limit_is_refused_with_that_limit(outcomes, template):
    assert TEMPLATES[template] in outcomes[template]


def test_no_refusal_takes_much_memory(outcomes):
    assert outcomes["peak_mb"] < 700
