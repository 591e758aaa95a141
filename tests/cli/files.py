"""Files for the command to read."""

import json
from pathlib import Path

from tests.support.batches import HAIKU
from tests.support.simulator import ROLE

STORE = "s3://lake/store"
BEDROCK = ["--backend", "bedrock", "--model", HAIKU, "--role-arn", ROLE, "--store", STORE, "--poll-seconds", "0.001"]
ASK = ["--prompt", "{{ text }}"]


def rows_file(rows, name="rows.jsonl"):
    """That many rows with an `id` and a `text`, or these very rows."""
    rows = [{"id": number, "text": f"row {number}"} for number in range(rows)] if isinstance(rows, int) else rows
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def script(body, name="job.py"):
    imports = "from airflow_llm_batch import Batch, Corpus, Limits, Table\nfrom airflow_llm_batch.backends import *\n"
    Path(name).write_text(imports + body)
    return name
