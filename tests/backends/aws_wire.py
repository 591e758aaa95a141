"""Real botocore clients whose HTTP replies a test scripts, for what no well-behaved server would send."""

import io
import json
from collections import defaultdict
from functools import cache

import boto3
import pyarrow as pa
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import ReadTimeoutError
from urllib3 import HTTPResponse

from airflow_llm_batch.domain.columns import REQUESTS

ACCOUNT = "123456789012"
SHARD = "s3://lake/store/shards/0123456789abcdef0123456789abcdef"
NAME = "llm-batch-0123456789abcdef0123456789abcdef"
LOST = ReadTimeoutError(endpoint_url="http://127.0.0.1")


def ok(body=None, **headers):
    return 200, headers, body if isinstance(body, bytes) else json.dumps(body or {}).encode()


def refusal(status, code, message):
    return status, {"x-amzn-errortype": code}, json.dumps({"__type": code, "message": message}).encode()


def xml_refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


def encode(backend, recipe, *texts):
    rows = {"record": list(range(len(texts))), "text": list(texts), "documents": [None] * len(texts)}
    return backend._encoder(recipe)(pa.record_batch(rows, schema=REQUESTS)).to_pylist()


def by_record(batches):
    return {row["record"]: row for batch in batches for row in batch.to_pylist()}


@cache
def session():
    """One for all tests, because a new session spends most of a second reading its service models."""
    return boto3.Session()


class Wire:
    """`Connections` in which each operation gives its scripted replies in turn, and then repeats the last."""

    def __init__(self, tries=1):
        self.replies, self.sent, self.regions, self.tries = {}, defaultdict(list), set(), tries
        self.signed_in_as(ACCOUNT)

    def on(self, operation, *replies):
        self.replies[operation] = list(replies)

    def signed_in_as(self, account):
        result = f"<GetCallerIdentityResult><Account>{account}</Account></GetCallerIdentityResult>"
        self.on("GetCallerIdentity", ok(f"<R>{result}</R>".encode()))

    def holds(self, objects):
        """Serve these S3 objects, by key, listed one to a page."""

        def page(request):
            query = dict(pair.split("=") for pair in request.url.replace("%2F", "/").split("?")[1].split("&"))
            keys = sorted(key for key in objects if key.startswith(query["prefix"]))
            at = int(query.get("continuation-token", 0))
            more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{at + 1}</NextContinuationToken>"
            entry = f"<Contents><Key>{keys[at]}</Key></Contents>" if keys else ""
            return ok(f"<R>{entry}{more if at + 1 < len(keys) else ''}</R>".encode())

        self.on("ListObjectsV2", page)
        self.on("GetObject", lambda request: ok(objects[request.url.split("/lake/")[1]]))

    def body(self, operation):
        return json.loads(self.sent[operation][-1].body)

    def aws_client(self, service, access):
        config = Config(retries={"mode": "standard", "total_max_attempts": self.tries})
        client = session().client(service, region_name=access.region_name, config=config)
        client.meta.events.register("before-send", self._reply)
        self.regions.add(client.meta.region_name)
        return client

    def _reply(self, request, event_name, **_):
        operation = event_name.rsplit(".", 1)[1]
        self.sent[operation].append(request)
        script = self.replies[operation]
        reply = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(reply, Exception):
            raise reply
        status, headers, body = reply(request) if callable(reply) else reply
        raw = HTTPResponse(io.BytesIO(body), preload_content=False)
        return AWSResponse(request.url, status, {"content-length": str(len(body)), **headers}, raw)
