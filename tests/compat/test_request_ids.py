"""An id that changes between releases bills a user's whole corpus again. Never edit an expected value here."""

import dataclasses
import datetime
import decimal
import hashlib
from typing import Literal

import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_llm_batch import Batch, Corpus, Embedding, Labels, Limits, Prompt, Scores
from airflow_llm_batch.domain.identity import RequestIds, encode
from airflow_llm_batch.domain.requests import Recipe
from tests.support.memory_service import InMemory, Service

ROW = {
    "text": 'Caf\u00e9 "ferm\u00e9"\n\U0001f600',
    "count": 9007199254740993,
    "share": 0.1,
    "flag": True,
    "day": datetime.date(2026, 3, 1),
    "moment": datetime.datetime(2026, 3, 1, 12, 30, tzinfo=datetime.UTC),
    "amount": decimal.Decimal("12.50"),
    "tags": ["a", "b"],
    "sources": [{"title": "Hours", "text": "Closed on Sundays."}],
}


class Triage(pydantic.BaseModel):
    urgency: Literal["low", "high"]
    summary: str = pydantic.Field(description="One sentence.")
    refund: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Templated(InMemory):
    chat_template: str | None = None

    def _template_identity(self):
        return self.chat_template


def request_id(folder, prompt="{{ text }}", output=str, limits=None, **backend):
    backend = Templated(backend.pop("model", "model"), service=Service(), min_records=2, on_demand=False, **backend)
    corpus = Corpus.from_frame(pd.DataFrame([ROW]))
    batch = Batch(corpus, prompt=prompt, output=output, backend=backend, store=folder, limits=limits or Limits())
    return batch.run().to_arrow()["llm_request_id"][0].as_py()


GOLDEN = {
    "plain": ({}, "38efd8ea722b37fd907ef108461ba183"),
    "model": ({"model": "another"}, "31525b335019006aa6435e2746e56667"),
    "revision": ({"revision": "v2"}, "a4ef146747440659730b3d66b0c89076"),
    "parameters": (
        {"parameters": {"top_p": 0.9, "stop": ["\n"], "seed": 7, "think": False}},
        "694109c1a4194f3bc3086f14ba7672a8",
    ),
    "temperature": ({"prompt": Prompt("{{ text }}", temperature=0)}, "e25e175ddca97f6a2f52fa0daa199e1b"),
    "turns": (
        {"prompt": Prompt("{{ text }}", system="Be brief.", examples=[("Hi", "Hello")])},
        "87019d3f06fcbb61f89605288538493d",
    ),
    "documents": ({"prompt": Prompt("{{ text }}", documents="sources")}, "9753871ad0871f93b0bf617b8c84a0e2"),
    "chat template": ({"chat_template": "rag"}, "c6c1c5b01b86ad971f77a9b2e4f80e90"),
    "values": (
        {"prompt": "{{ count }} {{ share }} {{ flag }} {{ day }} {{ moment }} {{ amount }}"},
        "8c5b334edf69102118ca54db88930d38",
    ),
    "nested values": (
        {"prompt": "{{ tags }} {{ sources }}\n{% for tag in tags %}\n- {{ tag }}\n{% endfor %}\n"},
        "e204d8b5507c3539ab2a3291eefd6b49",
    ),
    "labels": ({"output": Labels(["yes", "no"])}, "968d62b1ed9d9d91545954eaf1224753"),
    "pydantic": ({"output": Triage}, "cf0c8fff002ec6aba2a66d8e3a06c10e"),
    "json schema": (
        {"output": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}}},
        "2e874ab7f696669dc12841b07f3b411d",
    ),
    "scores": ({"output": Scores()}, "69d9d858df195e55bd0cf14649c73b04"),
    "embedding": ({"output": Embedding()}, "22fd19a8743818d6a605107fd9fc1e60"),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_request_ids(tmp_path, name):
    settings, expected = GOLDEN[name]
    assert request_id(tmp_path, **settings) == expected


def test_no_two_golden_requests_share_an_id():
    assert len({expected for _, expected in GOLDEN.values()}) == len(GOLDEN)


def test_the_plain_id_is_the_hash_that_the_docs_spell_out():
    spelled = (
        b"lsllm-batch request 1\xffdsmodel\xffsmodel\xffe"
        b"ldsparts\xffldstext\xffs" + ROW["text"].encode() + b"\xffstype\xffstext\xffeesrole\xffsuser\xffeee"
    )
    assert hashlib.sha256(spelled).hexdigest()[:32] == GOLDEN["plain"][1]


@pytest.mark.parametrize(
    ("settings", "same_as"),
    [
        ({"prompt": Prompt("{{ text }}", max_tokens=9)}, "plain"),
        ({"prompt": "{% if true %}{{ text }}{% endif %}"}, "plain"),
        ({"region": "elsewhere", "account": "2", "parameters": {}, "limits": Limits(shard_mb=1)}, "plain"),
        ({"prompt": Prompt("{{ text }}", temperature=0.0)}, "temperature"),
        ({"parameters": {"temperature": 0}}, "temperature"),
        ({"parameters": {"think": False, "seed": 7.0, "stop": ("\n",), "top_p": 0.9}}, "parameters"),
        ({"output": Triage.model_json_schema()}, "pydantic"),
    ],
)
def test_what_does_not_change_the_answer_does_not_change_the_id(tmp_path, settings, same_as):
    assert request_id(tmp_path, **settings) == GOLDEN[same_as][1]


@given(texts=st.lists(st.none() | st.text()), system=st.none() | st.text(), skip=st.integers(0, 3))
def test_ids_by_the_column_equal_ids_one_by_one(texts, system, skip):
    ids, column = RequestIds({"model": "m"}, Recipe(system=system)), pa.array(texts, pa.large_string())[skip:]
    found = ids.many(column, pa.nulls(len(column), pa.large_string()))
    assert found.to_pylist() == [None if text is None else ids.one(text) for text in texts[skip:]]


_WORDS = st.text("sle", max_size=2)
_VALUES = st.recursive(
    st.none() | st.sampled_from([2, 2.0, 2.5]) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(_VALUES, min_size=10, max_size=20))
def test_only_equal_values_share_an_encoding(values):
    assert all((encode(one) == encode(other)) == (one == other) for one in values for other in values)
