import json
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from airflow_llm_batch.backends import Bedrock, SageMaker
from tests.backends.aws_shards import CONNECTIONS
from tests.backends.aws_wire import ACCOUNT, NAME, Wire, xml_refusal
from tests.support.simulator import ROLE, simulator  # noqa: F401

HAIKU = "anthropic.claude-haiku-4-5-20251001-v1:0"
BEDROCK = Bedrock(f"us.{HAIKU}", role_arn=ROLE)
SAGEMAKER = SageMaker("Classifier", instance_type="ml.m5.large", instance_count=2)
STORE, OBJECTS = "s3://lake/store", "arn:aws:s3:::lake/store"


@pytest.fixture
def aws(simulator):  # noqa: F811
    simulator.add_sagemaker_model("Classifier", str)
    return simulator


def findings(backend, store=STORE):
    checks = backend._diagnose(CONNECTIONS, store)
    assert len(checks) == 5
    return {check.name: f"{check.result}: {check.detail}" for check in checks if check.result != "ok"}


def test_a_sound_account_passes_every_check(aws):
    assert findings(BEDROCK) == findings(replace(BEDROCK, model="amazon.nova-lite-v1:0")) == findings(SAGEMAKER) == {}


def test_each_bedrock_fault_is_found_with_its_fix(aws):
    aws.create_bucket("abroad", region="eu-west-1")
    aws.quotas.min_records, aws.quotas.records_per_job = 1000, 50_000
    role = aws.create_role("other", trusts="lambda.amazonaws.com")
    found = findings(Bedrock(HAIKU, role_arn=role), "s3://abroad/store")
    assert all(finding.startswith("failed") for finding in found.values())
    assert "is in eu-west-1" in found["Store's Region"]
    assert "does not trust bedrock.amazonaws.com" in found["Role's trust"]
    assert "inference profile" in found["Model access"]
    assert "min_records=1000, max_records=50000" in found["Quotas"]


def test_each_sagemaker_fault_is_found_with_its_fix(aws):
    aws.quotas.instances = 1
    found = findings(replace(SAGEMAKER, model="absent"), "s3://nowhere/store")
    assert found["Store's Region"].startswith("failed: There is no bucket nowhere")
    assert found["Model"].startswith("failed")
    assert found["Role's trust"].startswith("unknown")
    assert "raise it to 2" in found["Instance quota"]


def test_a_check_that_may_not_be_made_is_unknown_and_not_failed(aws):
    aws.faults.refuse(("iam", "s3"), code="AccessDenied", message="No")
    aws.faults.refuse(("bedrock", "servicequotas"), code="AccessDeniedException", message="No")
    assert [finding.split(":")[0] for finding in findings(BEDROCK).values()] == ["unknown"] * 4


def test_another_models_quota_is_not_taken_for_this_ones(aws):
    found = findings(replace(BEDROCK, model="us.anthropic.claude-sonnet-4-20250514-v1:0"))
    assert found["Quotas"].startswith("unknown")


def test_bad_credentials_fail_one_check_and_no_other_is_tried():
    wire = Wire()
    wire.on("GetCallerIdentity", (403, {}, b"<R>" + xml_refusal(403, "InvalidClientTokenId")[2] + b"</R>"))
    assert [check.result for check in BEDROCK._diagnose(wire, STORE)] == ["failed"] + ["unknown"] * 4


def allows(policy, action, resource):
    return any(
        action in statement["Action"] and any(fnmatchcase(resource, pattern) for pattern in statement["Resource"])
        for statement in policy["Statement"]
    )


@pytest.mark.parametrize(("backend", "service"), [(BEDROCK, "bedrock"), (SAGEMAKER, "sagemaker")])
def test_a_jobs_role_reaches_its_shards_and_no_answer_and_the_caller_only_the_store(backend, service):
    trust, role, caller = json.loads(json.dumps(backend._policies(Wire(), STORE))).values()
    assert trust["Statement"][0]["Principal"] == {"Service": f"{service}.amazonaws.com"}
    assert trust["Statement"][0]["Condition"]["StringEquals"] == {"aws:SourceAccount": ACCOUNT}
    assert allows(role, "s3:GetObject", f"{OBJECTS}/shards/a/input/part-00000.jsonl")
    assert allows(role, "s3:PutObject", f"{OBJECTS}/shards/a/output/job/part-00000.jsonl.out")
    assert not allows(role, "s3:GetObject", f"{OBJECTS}/answers/a.parquet")
    assert not allows(role, "s3:PutObject", f"{OBJECTS}/log/00000001.json")
    assert allows(caller, "s3:PutObject", f"{OBJECTS}/log/00000001.json")
    assert not allows(caller, "s3:GetObject", f"{OBJECTS}-of-someone-else/a")


def test_bedrocks_policies_need_no_request_and_follow_the_settings():
    wire, elsewhere = Wire(), f"arn:aws:bedrock:us-west-2::foundation-model/{HAIKU}"
    usual = BEDROCK._policies(wire, STORE)
    other = replace(BEDROCK, leftovers="pending", kms_key_id="1234abcd")._policies(wire, STORE)
    assert not wire.sent
    assert allows(usual["role"], "bedrock:InvokeModel", elsewhere)
    assert not allows(usual["role"], "bedrock:InvokeModel", elsewhere.replace("haiku", "opus"))
    assert allows(usual["caller"], "iam:PassRole", ROLE)
    assert allows(usual["caller"], "bedrock:InvokeModel", elsewhere)
    assert not allows(other["caller"], "bedrock:InvokeModel", elsewhere)
    assert allows(other["role"], "kms:GenerateDataKey", f"arn:aws:kms:us-east-1:{ACCOUNT}:key/1234abcd")
    assert "kms" not in json.dumps(usual)


def test_a_sagemaker_caller_can_stop_only_this_packages_jobs():
    caller, arn = SAGEMAKER._policies(Wire(), STORE)["caller"], f"arn:aws:sagemaker:us-east-1:{ACCOUNT}"
    assert allows(caller, "sagemaker:DescribeModel", f"{arn}:model/classifier")
    assert allows(caller, "sagemaker:StopTransformJob", f"{arn}:transform-job/{NAME}")
    assert not allows(caller, "sagemaker:StopTransformJob", f"{arn}:transform-job/nightly")
