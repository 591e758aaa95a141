"""`llm-batch iam`."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from airflow_llm_batch.backends.aws.addresses import split_uri
from airflow_llm_batch.backends.aws.policies import allow
from airflow_llm_batch.backends.aws.settings import AwsBackend
from airflow_llm_batch.backends.connections import DefaultConnections
from airflow_llm_batch.cli import exits
from airflow_llm_batch.cli.batches import Request
from airflow_llm_batch.cli.screen import Screen, to_json
from airflow_llm_batch.domain.errors import ConfigError

_PURPOSES = {
    "trust": "The trust policy of the role under which jobs run",
    "role": "The permissions of that role",
    "caller": "The permissions of whoever runs the batch: you, or Airflow",
}


def iam(args: Namespace, screen: Screen) -> int:
    request = Request(args)
    if not isinstance(backend := request.backend, AwsBackend):
        raise ConfigError(
            f"IAM policies are for Bedrock and SageMaker, not {type(backend).__name__}. Name a Python file with such a "
            "Batch, or give --backend, --model and --store."
        )
    policies = backend._policies(DefaultConnections(), request.store)
    corpus = str(request.batch.corpus.uri) if args.source else ""
    if corpus.startswith(("s3://", "s3a://")):
        policies["caller"]["Statement"] += _reading(corpus.replace("s3a://", "s3://", 1), policies["caller"])
    screen.data(policies)
    if args.out is None:
        for name, policy in policies.items():
            screen.say(f"# {name}.json: {_PURPOSES[name]}", "bold")
            screen.say(to_json(policy, indent=2) + "\n", wrap=False)
        return exits.OK
    folder = Path(os.path.expanduser(args.out))
    folder.mkdir(parents=True, exist_ok=True)
    for name, policy in policies.items():
        (folder / f"{name}.json").write_text(to_json(policy, indent=2) + "\n")
    screen.facts((str(folder / f"{name}.json"), _PURPOSES[name]) for name in policies)
    return exits.OK


def _reading(corpus: str, caller: dict[str, Any]) -> list[dict[str, Any]]:
    """The right to read what the corpus's URI may stand for, whatever fills its template or matches its glob."""
    bucket, key = split_uri(corpus)
    if re.search(r"[{*?\[]", bucket):
        raise ConfigError(f"The corpus's bucket, {bucket!r}, is not a plain name, so no policy can be confined to it.")
    partition = caller["Statement"][0]["Resource"][0].split(":")[1]
    arn, fixed = f"arn:{partition}:s3:::{bucket}", re.split(r"[{*?\[]", key)[0].replace("$", "${$}")
    return [allow("ListCorpus", ["s3:ListBucket"], [arn]), allow("ReadCorpus", ["s3:GetObject"], [f"{arn}/{fixed}*"])]
