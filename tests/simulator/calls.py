"""What a plain boto3 user would write to run jobs."""

import json

import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.simulator import ROLE

HAIKU = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
ONE_TRY = Config(retries={"total_max_attempts": 1})
RUNNING = ("Submitted", "Validating", "Scheduled", "InProgress", "Stopping")


def converse(text, **more):
    return {"messages": [{"role": "user", "content": [{"text": text}]}], **more}


def prompts(count):
    return [converse(f"row {number}") for number in range(count)]


def refusal(call, *arguments, **keywords):
    """The code and message of the error that the call must raise."""
    with pytest.raises(ClientError) as raised:
        call(*arguments, **keywords)
    return raised.value.response["Error"]["Code"], raised.value.response["Error"]["Message"]


class User:
    """Has a client for each service as an attribute, made on first use."""

    def __init__(self, simulator, **arguments):
        self._simulator, self._arguments = simulator, {"config": ONE_TRY, **arguments}

    def __getattr__(self, name):
        service = {"runtime": "bedrock-runtime", "quotas": "service-quotas"}.get(name, name)
        setattr(self, name, self._simulator.client(service, **self._arguments))
        return getattr(self, name)

    def put(self, key, lines):
        body = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
        self.s3.put_object(Bucket="lake", Key=key, Body=body.encode())

    def files(self, prefix):
        keys = [item["Key"] for item in self.s3.list_objects_v2(Bucket="lake", Prefix=prefix).get("Contents", [])]
        return {key.removeprefix(prefix): self.s3.get_object(Bucket="lake", Key=key)["Body"].read() for key in keys}

    def create(self, name="job", bodies=None, source=None, **changes):
        if source is None:
            records = enumerate(prompts(100) if bodies is None else bodies)
            self.put("in/part.jsonl", [{"recordId": f"R{at:010}", "modelInput": body} for at, body in records])
        request = {
            "jobName": name,
            "roleArn": ROLE,
            "modelId": HAIKU,
            "modelInvocationType": "Converse",
            "inputDataConfig": {"s3InputDataConfig": {"s3Uri": source or "s3://lake/in/part.jsonl"}},
            "outputDataConfig": {"s3OutputDataConfig": {"s3Uri": "s3://lake/out/"}},
        }
        return self.bedrock.create_model_invocation_job(**request | changes)["jobArn"]

    def status(self, arn):
        return self.bedrock.get_model_invocation_job(jobIdentifier=arn)["status"]

    def finish(self, arn):
        while (job := self.bedrock.get_model_invocation_job(jobIdentifier=arn))["status"] in RUNNING:
            pass
        return job

    def output(self, arn):
        return self.files(f"out/{arn[-12:]}/")

    def lines(self, arn):
        return [json.loads(line) for line in self.output(arn).get("part.jsonl.out", b"").splitlines()]

    def start_transform(self, name="job", source="s3://lake/in/", into="s3://lake/out/", **changes):
        request = {
            "TransformJobName": name,
            "ModelName": "model",
            "BatchStrategy": "SingleRecord",
            "TransformInput": {
                "DataSource": {"S3DataSource": {"S3DataType": changes.pop("kind", "S3Prefix"), "S3Uri": source}},
                "ContentType": "application/json",
                "SplitType": "Line",
                **changes.pop("reading", {}),
            },
            "TransformOutput": {
                "S3OutputPath": into,
                "Accept": "application/json",
                "AssembleWith": "Line",
                **changes.pop("writing", {}),
            },
            "TransformResources": {"InstanceType": "ml.m5.large", "InstanceCount": changes.pop("instances", 1)},
        }
        self.sagemaker.create_transform_job(**{key: value for key, value in (request | changes).items() if value})

    def finish_transform(self, name="job"):
        while (job := self.sagemaker.describe_transform_job(TransformJobName=name))["TransformJobStatus"] in RUNNING:
            pass
        return job

    def transform(self, name="job", **changes):
        self.start_transform(name, **changes)
        return self.finish_transform(name)

    def data_log(self, name="job"):
        group = {"logGroupName": "/aws/sagemaker/TransformJobs"}
        streams = self.logs.describe_log_streams(**group, logStreamNamePrefix=f"{name}/")["logStreams"]
        [stream] = [it["logStreamName"] for it in streams if it["logStreamName"].endswith("/data-log")]
        return "\n".join(it["message"] for it in self.logs.get_log_events(**group, logStreamName=stream)["events"])
