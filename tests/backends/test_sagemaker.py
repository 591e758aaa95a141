import json
import uuid

import msgspec
import pytest

from airflow_llm_batch.backends import Container, Price, SageMaker
from airflow_llm_batch.backends.sagemaker.outputs import OutputReader
from airflow_llm_batch.domain.errors import ConfigError
from airflow_llm_batch.domain.requests import OutputSpec, Recipe
from tests.backends.aws_wire import Wire, encode

SCORES, EMBED = Recipe(output=OutputSpec("scores")), Recipe(output=OutputSpec("embedding"))
CHAT = Recipe(system="Be brief.", instruction="One word.", max_tokens=9, temperature=0.5)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\n\nOne word."}]
OWN = Container(request=lambda text: {"input": text.upper()}, response=lambda reply: reply["output"])
SAMPLING = {"max_new_tokens": 9, "return_full_text": False, "do_sample": True, "temperature": 0.5}


def sagemaker(model="classifier", **settings):
    return SageMaker(model, **{"instance_type": "ml.m5.large", **settings})


def sent(recipe, **settings):
    backend = sagemaker(**settings)
    backend._check(recipe, "s3://lake/store", documents=False)
    (line,) = encode(backend, recipe, "Hi")
    return json.loads(line)


def read(kind, reply, response=None):
    line = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    (got,) = OutputReader(kind, response).read_file([line + b"\n"], 1)
    return got


@pytest.mark.parametrize(
    ("recipe", "settings", "request_body"),
    [
        (SCORES, {}, {"inputs": "Hi", "parameters": {"top_k": None, "truncation": True}}),
        (SCORES, {"parameters": {"top_k": 3}}, {"inputs": "Hi", "parameters": {"top_k": 3, "truncation": True}}),
        (EMBED, {}, {"inputs": "Hi", "parameters": {"truncation": True}}),
        (CHAT, {}, {"inputs": "Be brief.\n\nHi\n\nOne word.", "parameters": SAMPLING}),
        (CHAT, {"chat": True}, {"inputs": MESSAGES, "parameters": SAMPLING}),
        (Recipe(), {"parameters": {"return_full_text": None}}, {"inputs": "Hi", "parameters": {"max_new_tokens": 256}}),
        (
            Recipe(temperature=0),
            {"container": "tgi"},
            {
                "inputs": "Hi",
                "parameters": {"max_new_tokens": 256, "return_full_text": False, "do_sample": False, "details": True},
            },
        ),
        (CHAT, {"container": "lmi", "chat": True}, {"messages": MESSAGES, "max_tokens": 9, "temperature": 0.5}),
        (Recipe(instruction="Sort."), {"container": OWN}, {"input": "HI\n\nSORT."}),
        (Recipe(output=SCORES.output, instruction="Sort."), {"container": OWN}, {"input": "HI"}),
    ],
)
def test_each_container_is_sent_its_own_form(recipe, settings, request_body):
    assert sent(recipe, **settings) == request_body


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "my_model"}, "model="),
        ({"instance_type": "m5.large"}, "instance_type="),
        ({"instance_count": 101}, "instance_count="),
        ({"container": "vllm"}, "container="),
        ({"batch_strategy": "MultiRecord"}, "one JSON value a request"),
        ({"max_concurrency": 17}, "100 MB"),
        ({"invocation_timeout_seconds": 3601}, "invocation_timeout_seconds="),
        ({"environment": {f"V{n}": "" for n in range(17)}}, "at most 16"),
        ({"environment": {"WORKERS": 2}}, "WORKERS must be a string"),
        ({"instance_type": "ml.g4dn.xlarge", "volume_kms_key_id": "alias/k"}, "its own disks"),
        ({"price": Price(input=1)}, "instance_hour"),
        ({"container": OWN, "parameters": {"a": 1}}, "whole request"),
    ],
)
def test_illegal_settings_are_refused_as_the_dag_is_parsed(settings, words):
    with pytest.raises(ConfigError, match=words):
        sagemaker(**settings)


@pytest.mark.parametrize(
    ("recipe", "settings", "words"),
    [
        (SCORES, {"container": "tgi"}, "for generating text"),
        (Recipe(output=SCORES.output, system="Hi"), {}, "system="),
        (Recipe(), {"parameters": {"max_new_tokens": 5}}, "max_tokens="),
        (CHAT, {"parameters": {"temperature": 1}}, "Keep one"),
        (CHAT, {"container": OWN}, "cannot reach your container"),
        (SCORES, {"container": Container(request=lambda text: text["a"], response=str)}, "TypeError"),
        (SCORES, {"container": Container(request=lambda text: {text}, response=str)}, "plain JSON"),
        (SCORES, {"container": Container(request=lambda _: str(uuid.uuid4()), response=str)}, "two different"),
    ],
)
def test_what_a_container_cannot_be_asked_is_refused_before_upload(recipe, settings, words):
    with pytest.raises(ConfigError, match=words):
        sent(recipe, **settings)


def test_what_a_custom_request_sends_is_part_of_the_request_id():
    def identity(request):
        return sagemaker(container=Container(request=request, response=str))._template_identity()

    # A change to this value would make every user of a Container buy their corpus again.
    golden = "container:fb86ff48279b12deaf127004a3a2004f015bf52ddd9eee78558044a7f490ab48"
    assert identity(lambda text: {"a": text, "b": 1}) == golden
    assert identity(lambda text: {"b": 1, "a": text}) == golden
    assert len({identity(change) for change in (str, str.lower, str.strip, lambda text: text[:2000])}) == 4
    assert sagemaker(chat=True)._template_identity() != sagemaker()._template_identity()


def test_environment_values_stay_out_of_the_target_the_pins_and_the_repr():
    backend, wire = sagemaker(environment={"HF_TOKEN": "hunter2"}, revision="1"), Wire()
    recorded = f"{backend!r} {backend._pin(wire)} {msgspec.json.encode(backend._target(SCORES, wire))}"
    assert "HF_TOKEN" in recorded
    assert "hunter2" not in recorded


def test_a_shard_has_files_for_every_instance_and_no_line_above_the_payload():
    capacity = sagemaker(instance_count=3, max_payload_mb=2)._capacity()
    assert capacity.min_files % 3 == 0
    assert (capacity.instances, capacity.max_file_records, capacity.max_record_bytes) == (3, 1000, 2_000_000)


PAIRS = [{"label": "NEG", "score": 0.75}, {"label": "POS", "score": 0.25}]


@pytest.mark.parametrize(
    "reply", [PAIRS, [PAIRS], {"sequence": "Hi", "labels": ["NEG", "POS"], "scores": [0.75, 0.25]}]
)
def test_scores_are_read_in_every_nesting(reply):
    assert json.loads(read("scores", reply).text) == {"NEG": 0.75, "POS": 0.25}


@pytest.mark.parametrize("reply", [[[[1, 2], [3, 6]]], [[2, 4]], [2, 4]])
def test_token_vectors_are_pooled(reply):
    assert list(read("embedding", reply).vector) == [2, 4]


@pytest.mark.parametrize(
    ("reply", "outcome", "text", "output_tokens"),
    [
        ([{"generated_text": "a\u2028\ud83d"}], "answered", "a\u2028\ufffd", None),
        ({"generated_text": "a", "details": {"finish_reason": "length", "generated_tokens": 9}}, "truncated", "a", 9),
        ({"generated_text": "", "details": {"finish_reason": "error"}}, "retry", None, None),
        ([{"summary_text": ""}], "answered", None, None),
        (
            {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 2}},
            "answered",
            "a",
            2,
        ),
    ],
)
def test_generations_are_read_in_every_form(reply, outcome, text, output_tokens):
    got = read("text", reply)
    assert (got.outcome, got.text, got.output_tokens) == (outcome, text, output_tokens)


@pytest.mark.parametrize(
    ("kind", "reply", "words"),
    [
        ("labels", PAIRS, "output=Scores()"),
        ("text", {"error": "Out of memory", "code": 424}, "Out of memory"),
        ("text", [{"generated_text": "a"}, {"generated_text": "b"}], "no generated text"),
        ("scores", [{"generated_text": "a"}], "no class scores"),
        ("scores", [], "no class scores"),
        ("embedding", [[1, 2], [3]], "no vector"),
        ("embedding", [None], "no vector"),
        ("text", b"<html>", "not JSON"),
    ],
)
def test_a_reply_in_the_wrong_form_is_an_error_that_quotes_it(kind, reply, words):
    got = read(kind, reply)
    assert got.outcome == "failed"
    assert words in got.error
    assert (reply.decode() if isinstance(reply, bytes) else json.dumps(reply)) in got.error


def test_a_custom_response_gives_each_kind_of_answer():
    assert read("text", {"output": "a"}, OWN.response).text == "a"
    assert read("json", {"output": {"n": 1}}, OWN.response).text == '{"n":1}'
    assert read("scores", {"output": {"A": 1}}, OWN.response).text == '{"A":1.0}'
    assert list(read("embedding", {"output": [1, 2]}, OWN.response).vector) == [1, 2]
    assert read("text", {"output": None}, OWN.response).outcome == "answered"
    assert "KeyError('output')" in read("text", {}, OWN.response).error


@pytest.mark.parametrize("lines", [0, 1, 15])
def test_output_is_never_paired_by_guess(lines):
    replies = OutputReader("text", None).read_file([b'{"generated_text": "a"}\n'] * lines, 5)
    assert [reply.outcome for reply in replies] == ["failed"] * 5
    assert f"5 input lines gave {lines} output lines" in replies[0].error
