import json

import pytest

from airflow_llm_batch.simulator.api import CAUSES, Fate, Quotas, Readings
from tests.simulator.calls import HAIKU, User, converse, prompts, refusal
from tests.support.machine import wait_for


def test_a_job_goes_through_each_status_and_answers_every_record_out_of_order(simulator, user):
    simulator.job_polls = 4
    arn = user.create()
    assert [user.status(arn) for _ in range(4)] == ["Submitted", "Validating", "Scheduled", "InProgress"]
    assert user.output(arn) == {}
    assert user.status(arn) == "Completed"
    lines = user.lines(arn)
    ids = [line["recordId"] for line in lines]
    assert ids != sorted(ids) == [f"R{at:010}" for at in range(100)]
    for line in lines:
        text = f"row {int(line['recordId'][1:])}"
        assert line["modelInput"] == converse(text)
        [block] = line["modelOutput"]["output"]["message"]["content"]
        assert (block["text"], block["toolUse"]) == (f"echo: {text}", None)
    assert json.loads(user.output(arn)["manifest.json.out"]) == {
        "totalRecordCount": 100,
        "processedRecordCount": 100,
        "successRecordCount": 100,
        "errorRecordCount": 0,
        "inputTokenCount": 200,
        "outputTokenCount": 300,
    }
    assert (len(simulator.bill), simulator.bill.output_tokens, simulator.bill.repeats()) == (100, 300, {})


def test_the_bill_shows_a_request_bought_in_a_job_and_again_on_demand(simulator, user):
    user.finish(user.create())
    user.runtime.converse(modelId=HAIKU, **converse("row 7"))
    user.runtime.converse(modelId=HAIKU, **converse("row 8", system=[{"text": "Another request."}]))
    assert simulator.bill.repeats() == {"row 7": 2}
    assert simulator.bill.on_demand.prompts == ["row 7", "row 8"]
    assert {charge.job for charge in simulator.bill.in_jobs} == {"job"}


def test_a_timed_job_ends_without_being_polled(simulator, user):
    simulator.job_seconds = 0.1
    user.create()
    wait_for(lambda: simulator.jobs[0].status == "Completed", "the job", every=0.02)
    assert simulator.calls["GetModelInvocationJob"] == 0


def test_held_jobs_end_only_when_released(simulator, user):
    simulator.hold()
    first, second = user.create("a"), user.create("b")
    assert {user.status(first) for _ in range(5)} == {"InProgress"}
    simulator.release(simulator.jobs[1])
    assert (user.status(first), user.status(second)) == ("InProgress", "Completed")
    simulator.release()
    assert simulator.jobs[0].status == "Completed"
    assert simulator.peak_jobs == 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "a" + "-" * 40 + "_"}, "'jobName' failed"),
        ({"name": "a" * 64}, "less than or equal to 63"),
        ({"source": "s3://lake/dt=2026-01-01/a.jsonl"}, "s3Uri' failed"),
        ({"clientRequestToken": "a_b"}, "'clientRequestToken' failed"),
        ({"timeoutDurationInHours": 169}, "168"),
        ({"tags": [{"key": "a", "value": "b#"}]}, "tags.1.member.value"),
        ({"modelId": HAIKU.removeprefix("us.")}, "model identifier is invalid"),
        ({"modelId": HAIKU.replace("us.", "eu.")}, "model identifier is invalid"),
        ({"modelId": "cohere.embed-english-v3"}, "not supported"),
        ({"roleArn": "arn:aws:iam::123456789012:role/nobody"}, "trust policy"),
    ],
)
def test_an_illegal_create_is_refused_and_makes_no_job(simulator, user, changes, words):
    code, message = refusal(user.create, **changes)
    assert (code, simulator.jobs) == ("ValidationException", [])
    assert words in message


def test_only_a_role_that_trusts_bedrock_is_accepted(simulator, user):
    assert "trust" in refusal(user.create, roleArn=simulator.create_role("ec2", trusts="ec2.amazonaws.com"))[1]
    assert user.create(roleArn=simulator.create_role("mine"))


@pytest.mark.parametrize(
    ("quotas", "words"),
    [
        (Quotas(min_records=101), "contains less records (100) than the required minimum of: 101"),
        (Quotas(records_per_file=99), "more records in one file (100)"),
        (Quotas(records_per_job=99), "more records (100)"),
        (Quotas(file_bytes=99), "more bytes in one file"),
        (Quotas(job_bytes=99), "more bytes ("),
    ],
)
def test_a_job_outside_a_quota_is_created_and_then_fails(simulator, user, quotas, words):
    simulator.quotas = quotas
    job = user.finish(user.create())
    assert (job["status"], user.output(job["jobArn"]), simulator.bill) == ("Failed", {}, [])
    assert words in job["message"]


def test_unreadable_input_fails_validation(simulator, user):
    simulator.create_bucket("far", region="eu-west-1")
    user.put("bad/a.jsonl", [{"modelInput": {}}, "{"])
    user.put("bad/a.json", [{"modelInput": {}}])
    for name, source, words in [
        ("framing", "s3://lake/bad/", "Line 2 of a.jsonl"),
        ("suffix", "s3://lake/bad/a.json", "No .jsonl file"),
        ("region", "s3://far/in/", "ListBucket permissions for S3URI: s3://far/in/"),
    ]:
        assert words in user.finish(user.create(name, source=source))["message"]


def test_each_known_cause_can_fail_a_job_or_refuse_a_create(simulator, user):
    for number, (cause, text) in enumerate(CAUSES.items()):
        simulator.faults.next_jobs(Fate.invalid(cause))
        job = user.finish(user.create(f"job{number}", bodies=[]))
        assert (job["status"], job["message"]) == (
            "Failed",
            text.format(input="s3://lake/in/part.jsonl", output="s3://lake/out/"),
        )
    simulator.faults.refuse(message="pass_role", code="AccessDeniedException")
    assert refusal(user.create) == ("AccessDeniedException", CAUSES["pass_role"])


@pytest.mark.parametrize(
    ("fate", "other_reading", "status", "lines", "errors", "manifest"),
    [
        (Fate.partial(70), False, "PartiallyCompleted", 70, 0, True),
        (Fate.partial(70), True, "PartiallyCompleted", 100, 30, True),
        (Fate.expired(), False, "Expired", 0, 0, False),
        (Fate.failed(20), False, "Failed", 20, 0, False),
        (Fate.failed(20), True, "Failed", 0, 0, False),
        (Fate.stopped(30), False, "Stopped", 30, 0, False),
        (Fate.stopped(30), True, "Stopped", 30, 0, True),
        (Fate.all_errors(), False, "Completed", 100, 100, True),
        (Fate(manifest="absent"), False, "Completed", 100, 0, False),
    ],
)
def test_only_the_answers_in_the_output_are_billed_as_delivered(
    simulator, user, fate, other_reading, status, lines, errors, manifest
):
    simulator.readings = Readings.opposite() if other_reading else Readings()
    simulator.faults.next_jobs(fate)
    arn = user.create()
    assert user.finish(arn)["status"] == status
    output = user.lines(arn)
    answered = [line["modelInput"]["messages"][0]["content"][0]["text"] for line in output if "error" not in line]
    assert (len(output), len(answered), "manifest.json.out" in user.output(arn)) == (lines, lines - errors, manifest)
    assert simulator.bill.delivered.prompts == answered


def test_output_may_appear_early_or_break_off_and_the_manifest_may_vary(simulator, user):
    simulator.faults.next_jobs(Fate(early_lines=40, manifest="no_tokens"), Fate(cut_after=10, manifest="extra_key"))
    arn = user.create("early")
    assert (user.status(arn), len(user.lines(arn))) == ("InProgress", 40)
    assert (user.status(arn), len(user.lines(arn)), len(simulator.bill)) == ("Completed", 100, 100)
    assert len(json.loads(user.output(arn)["manifest.json.out"])) == 4
    output = user.output(user.finish(user.create("cut"))["jobArn"])
    *whole, broken = output["part.jsonl.out"].split(b"\n")
    assert len([json.loads(line) for line in whole]) == 10 == len(simulator.bill.delivered) - 100
    assert broken.startswith(b"{")
    assert b"recordId" not in broken
    assert len(json.loads(output["manifest.json.out"])) == 7


def test_a_record_fails_once_or_always_and_is_not_billed(simulator, user):
    simulator.faults.fail_records(lambda prompt: prompt == "row 1", code=429, times=1)
    simulator.faults.fail_records(lambda prompt: prompt == "row 2", message="Too long")

    def errors(name):
        lines = user.lines(user.finish(user.create(name))["jobArn"])
        return {int(line["recordId"][1:]): line["error"] for line in lines if "error" in line}

    assert {at: error["errorCode"] for at, error in errors("a").items()} == {1: 429, 2: 400}
    simulator.readings = Readings(error_codes_are_strings=True, errors_have_extra_keys=True)
    assert errors("b") == {2: {"errorCode": "400", "errorMessage": "Too long", "retryable": False, "expired": False}}
    assert len(simulator.bill) == 98 + 99


def test_a_stopped_job_keeps_what_it_had_done(simulator, user):
    simulator.hold()
    arn = user.create()
    user.status(arn)
    user.bedrock.stop_model_invocation_job(jobIdentifier=arn)
    assert [user.status(arn), user.status(arn)] == ["Stopping", "Stopped"]
    assert len(user.lines(arn)) == len(simulator.bill) == 50
    assert refusal(user.bedrock.stop_model_invocation_job, jobIdentifier=arn)[0] == "ValidationException"
    simulator.readings.late_stop_is_conflict = True
    assert refusal(user.bedrock.stop_model_invocation_job, jobIdentifier=arn)[0] == "ConflictException"


def test_a_job_stopped_in_the_queue_costs_nothing(simulator, user):
    simulator.job_polls = 10
    arn = user.create()
    user.bedrock.stop_model_invocation_job(jobIdentifier=arn)
    assert (user.finish(arn)["status"], user.output(arn), simulator.bill) == ("Stopped", {}, [])


def test_a_token_replays_and_a_name_clashes_under_either_reading(simulator, user):
    arn = user.create(clientRequestToken="t")
    assert user.create(clientRequestToken="t") == user.create("other", clientRequestToken="t") == arn
    assert refusal(user.create) == ("ConflictException", "The provided job name is currently in use.")
    simulator.readings.changed_replay_is_refused = True
    assert refusal(user.create, "other", clientRequestToken="t")[0] == "ConflictException"
    simulator.readings = Readings.opposite()
    assert refusal(user.create, clientRequestToken="t")[0] == "ValidationException"
    user.finish(arn)
    assert user.create(clientRequestToken="t") != arn


def test_the_job_quota_holds_for_each_model(simulator, user):
    simulator.quotas.jobs = 1
    simulator.hold()
    user.create("a")
    code, message = refusal(user.create, "b")
    assert code == "ServiceQuotaExceededException"
    assert "quota for number of concurrent invoke-model jobs" in message
    simulator.readings.job_quota_is_validation_error = True
    assert refusal(user.create, "b")[0] == "ValidationException"
    user.create("c", modelId="amazon.nova-lite-v1:0")
    simulator.release()
    user.create("b")
    assert [job.name for job in simulator.jobs] == ["a", "c", "b"]


def test_the_list_is_filtered_paged_and_may_lag(simulator, user):
    simulator.quotas.page_size = 2
    simulator.hold()
    for name in ["x1", "y1", "x2", "x3"]:
        user.create(name)
    simulator.release(simulator.jobs[0])

    def pages(**filters):
        found = user.bedrock.get_paginator("list_model_invocation_jobs").paginate(**filters)
        return [[job["jobName"] for job in page["invocationJobSummaries"]] for page in found]

    assert pages(nameContains="x") == [["x3", "x2"], ["x1"]]
    assert pages(statusEquals="InProgress", sortOrder="Ascending") == [["y1", "x2"], ["x3"]]
    assert pages(submitTimeBefore="2020-01-01") == [[]]
    simulator.faults.list_lag = 2
    user.create("late")
    assert [pages(nameContains="late") for _ in range(3)] == [[[]], [[]], [["late"]]]


def test_a_job_is_found_only_by_its_full_arn_in_its_own_region_and_account(simulator, user):
    arn = user.create(modelId="amazon.nova-lite-v1:0")
    assert user.finish(arn)["modelId"] == "arn:aws:bedrock:us-east-1::foundation-model/amazon.nova-lite-v1:0"
    assert refusal(user.status, arn[-12:]) == ("ValidationException", "The provided ARN is invalid.")
    assert refusal(User(simulator, region_name="eu-west-1").status, arn)[0] == "ResourceNotFoundException"
    keys = user.sts.assume_role(RoleArn="arn:aws:iam::999999999999:role/other", RoleSessionName="me")["Credentials"]
    assert refusal(User(simulator, aws_access_key_id=keys["AccessKeyId"]).status, arn)[0] == "ResourceNotFoundException"


@pytest.mark.parametrize(("flat", "nested"), [(False, "sub/b.jsonl.out"), (True, "b.jsonl.out")])
def test_every_jsonl_file_of_a_folder_is_run(simulator, user, flat, nested):
    simulator.readings.output_folders_are_flattened = flat
    for key in ["all/a.jsonl", "all/sub/b.jsonl", "all/notes.txt", "all-not/c.jsonl"]:
        user.put(key, [{"modelInput": body} for body in prompts(50)])
    job = user.finish(user.create(source="s3://lake/all"))
    assert job["successRecordCount"] == 100
    assert user.output(job["jobArn"]).keys() == {"a.jsonl.out", nested, "manifest.json.out"}


@pytest.mark.parametrize(("strict", "status"), [(False, "Completed"), (True, "Failed")])
def test_odd_record_ids_pass_under_one_reading(simulator, user, strict, status):
    simulator.readings.record_ids_are_strict = strict
    user.put("ids.jsonl", [{"recordId": "my_id", "modelInput": body} for body in prompts(100)])
    assert user.finish(user.create(source="s3://lake/ids.jsonl"))["status"] == status


def test_a_broken_answer_function_fails_the_job_with_its_error(simulator, user):
    simulator.answer = lambda question: 1 / 0
    job = user.finish(user.create())
    assert (job["status"], "ZeroDivisionError" in job["message"]) == ("Failed", True)
