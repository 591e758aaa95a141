import gzip
import json

import pytest

from airflow_llm_batch.simulator.api import ROLE, ContainerError, Fate
from tests.simulator.calls import refusal
from tests.support.machine import free_port

JSON_LINES = {"reading": {"ContentType": "application/jsonlines"}, "writing": {"Accept": "application/jsonlines"}}


def shout(request):
    if request["inputs"] == "poison":
        raise ValueError("cannot shout that")
    return request["inputs"].upper()


def rows(*texts):
    return [{"inputs": text} for text in texts]


@pytest.fixture(autouse=True)
def model(simulator, user):
    simulator.add_sagemaker_model("model", shout)
    user.put("in/a.jsonl", rows("a", "b\u2028c"))


def test_each_file_gives_one_output_in_the_same_order(simulator, user):
    user.put("in/sub/b.jsonl", rows("d"))
    assert user.transform(Tags=[{"Key": "team", "Value": "café"}])["TransformJobStatus"] == "Completed"
    assert user.files("out/") == {"a.jsonl.out": '"A"\n"B\u2028C"\n'.encode(), "sub/b.jsonl.out": b'"D"\n'}
    assert simulator.bill.prompts == ["a", "b\u2028c", "d"]
    simulator.readings.output_folders_are_flattened = True
    user.transform("flat", into="s3://lake/flat", writing={"AssembleWith": "None"})
    assert user.files("flat/") == {"a.jsonl.out": '"A""B\u2028C"'.encode(), "b.jsonl.out": b'"D"'}


def test_one_bad_record_loses_its_file_alone_and_the_log_says_why(simulator, user):
    user.put("in/0.jsonl", rows("x", "poison", "y"))
    job = user.transform()
    assert (job["TransformJobStatus"], job["FailureReason"]) == (
        "Failed",
        "ClientError: See job logs for more information",
    )
    assert list(user.files("out/")) == ["a.jsonl.out"]
    assert "[sagemaker logs]: lake/in/0.jsonl: ClientError: 400" in user.data_log()
    [event] = user.logs.filter_log_events(logGroupName="/aws/sagemaker/TransformJobs", filterPattern="shout")["events"]
    assert "cannot shout that" in event["message"]
    assert [charge.prompt for charge in simulator.bill if charge.lost] == ["x"]


def test_a_log_stream_is_paged_until_its_token_repeats(user):
    user.put("in/0.jsonl", rows("poison"))
    user.transform()
    where = {"logGroupName": "/aws/sagemaker/TransformJobs"}
    where["logStreamName"] = user.logs.describe_log_streams(**where)["logStreams"][1]["logStreamName"]
    lines, token = [], {}
    while True:
        page = user.logs.get_log_events(**where, **token, startFromHead=True, limit=2)
        lines += [event["message"] for event in page["events"]]
        if page["nextForwardToken"] == token.get("nextToken"):
            break
        token = {"nextToken": page["nextForwardToken"]}
    assert len(lines) > 2
    assert "\n".join(lines) == user.data_log()


def test_a_server_error_is_tried_again_as_often_as_the_job_allows(simulator, user):
    tries = []

    def broken(request):
        tries.append(request)
        raise ContainerError("Worker died", 500)

    simulator.add_sagemaker_model("model", broken)
    assert user.transform(ModelClientConfig={"InvocationsMaxRetries": 2})["FailureReason"].startswith("AlgorithmError")
    assert len(tries) == 3


def test_several_lines_go_in_one_request_by_default(user):
    assert user.transform(BatchStrategy=None)["TransformJobStatus"] == "Failed"
    assert "Extra data: line 2 column 1" in user.data_log()
    user.transform("lines", BatchStrategy=None, **JSON_LINES)
    assert user.files("out/")["a.jsonl.out"].count(b"\n") == 2


def test_no_request_is_larger_than_the_payload_limit(simulator, user):
    user.put("big/fits.jsonl", rows(*["x" * 700_000] * 2))
    user.put("big/over.jsonl", rows("x" * 1_100_000))
    # Two lines in one request would be "Extra data" to this container.
    user.transform(source="s3://lake/big/", BatchStrategy="MultiRecord", MaxPayloadInMB=1)
    assert list(user.files("out/")) == ["fits.jsonl.out"]
    assert "over.jsonl: Too much data" in user.data_log()


def test_a_prefix_takes_every_key_that_starts_with_it_and_a_manifest_only_its_own(user):
    user.s3.put_object(Bucket="lake", Key="z/part-1", Body=gzip.compress(b'{"inputs": "one"}\n'))
    user.s3.put_object(Bucket="lake", Key="z/part-10", Body=gzip.compress(b'{"inputs": "ten"}\n'))
    user.transform(source="s3://lake/z/part-1", reading={"CompressionType": "Gzip"})
    assert user.files("out/") == {"part-1.out": b'"ONE"\n', "part-10.out": b'"TEN"\n'}
    user.put("in/b.jsonl", rows("b"))
    user.put("manifest", [[{"prefix": "s3://lake/in/"}, "b.jsonl"]])
    user.transform("listed", source="s3://lake/manifest", kind="ManifestFile", into="s3://lake/listed/")
    assert user.files("listed/") == {"b.jsonl.out": b'"B"\n'}
    assert "No S3 objects" in user.transform("none", source="s3://lake/nothing")["FailureReason"]


def test_a_join_puts_the_reply_beside_the_record(simulator, user):
    user.put("join/a.jsonl", [{"id": "r1", "payload": {"inputs": "late"}}])
    join = {"InputFilter": "$.payload", "JoinSource": "Input", "OutputFilter": "$['id','SageMakerOutput']"}
    user.transform(source="s3://lake/join/", DataProcessing=join)
    assert json.loads(user.files("out/")["a.jsonl.out"]) == {"SageMakerOutput": "LATE", "id": "r1"}
    assert "Accept must equal" in refusal(user.transform, "b", DataProcessing=join, writing={"Accept": "text/csv"})[1]
    assert "not supported" in refusal(user.transform, "b", DataProcessing={"InputFilter": "$..payload"})[1]
    simulator.readings.json_lines_join_is_refused = True
    assert "application/jsonlines" in refusal(user.transform, "b", DataProcessing=join)[1]


@pytest.mark.parametrize(("bare", "status"), [(False, "Completed"), (True, "Failed")])
def test_a_filtered_string_is_sent_as_json_under_one_reading(simulator, user, bare, status):
    simulator.add_sagemaker_model("model", str.upper)
    simulator.readings.filtered_string_is_bare = bare
    assert user.transform(DataProcessing={"InputFilter": "$.inputs"})["TransformJobStatus"] == status


def test_illegal_creates_are_refused(simulator, user):
    assert "transformJobName" in refusal(user.transform, "a_b")[1]
    assert "Could not find model" in refusal(user.transform, ModelName="other")[1]
    assert "must not exceed 100" in refusal(user.transform, MaxConcurrentTransforms=17)[1]
    assert "less than or equal to 16" in refusal(user.transform, Environment={f"K{n}": "v" for n in range(17)})[1]
    user.transform()
    assert refusal(user.transform)[0] == "ResourceInUse"
    assert refusal(user.finish_transform, "absent")[0] == "ValidationException"
    simulator.readings.missing_transform_is_not_found = True
    assert refusal(user.finish_transform, "absent")[0] == "ResourceNotFound"


def test_the_instance_quota_names_its_limit_and_use(simulator, user):
    simulator.quotas.instances = 3
    simulator.hold()
    user.start_transform("a", instances=2)
    assert refusal(user.start_transform, "b", instances=2) == (
        "ResourceLimitExceeded",
        "The account-level service limit 'ml.m5.large for transform job usage' is 3 Instances, with current "
        "utilization of 2 Instances and a request delta of 2 Instances.",
    )
    simulator.release()
    assert user.transform("b", instances=2)["TransformJobStatus"] == "Completed"


def test_a_stopped_job_stores_nothing_and_a_failed_one_keeps_finished_files(simulator, user):
    user.put("in/b.jsonl", rows("d", "e"))
    user.start_transform()
    user.sagemaker.stop_transform_job(TransformJobName="job")
    assert (user.finish_transform()["TransformJobStatus"], user.files("out/")) == ("Stopped", {})
    simulator.faults.next_jobs(Fate.stopped(3), Fate.failed(3))
    assert (user.transform("b")["TransformJobStatus"], user.files("out/")) == ("Stopped", {})
    assert (user.transform("c")["TransformJobStatus"], list(user.files("out/"))) == ("Failed", ["a.jsonl.out"])
    assert len(simulator.bill.delivered) == 2


def test_the_list_has_ten_jobs_a_page(user):
    for number in range(12):
        user.start_transform(f"job-{number}")
    pages = user.sagemaker.get_paginator("list_transform_jobs").paginate(NameContains="job-")
    assert [len(page["TransformJobSummaries"]) for page in pages] == [10, 2]


def test_a_container_that_is_not_there_fails_its_ping(user):
    image = {"Image": f"http://127.0.0.1:{free_port()}"}
    user.sagemaker.create_model(ModelName="gone", ExecutionRoleArn=ROLE, PrimaryContainer=image)
    assert user.sagemaker.describe_model(ModelName="gone")["PrimaryContainer"] == image
    assert "failed to respond to ping" in user.transform(ModelName="gone")["FailureReason"]


def test_an_output_file_may_break_off(simulator, user):
    simulator.faults.next_jobs(Fate.truncated(1))
    assert user.transform()["TransformJobStatus"] == "Completed"
    assert (user.files("out/")["a.jsonl.out"][:6], user.files("out/")["a.jsonl.out"].count(b'"')) == (b'"A"\n"B', 3)
