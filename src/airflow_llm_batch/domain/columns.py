"""The Arrow forms in which requests and replies travel in bulk."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import pyarrow as pa

from airflow_llm_batch.domain.replies import Reply

REQUESTS = pa.schema(
    [
        ("record", pa.int64()),  # unique within a run, and below 16**11
        ("text", pa.large_string()),
        ("documents", pa.large_string()),  # a JSON array of objects, or null
    ]
)

REPLIES = pa.schema(
    [
        ("outcome", pa.string()),
        ("text", pa.large_string()),
        ("vector", pa.large_list(pa.float32())),
        ("error", pa.large_string()),
        ("input_tokens", pa.int64()),
        ("output_tokens", pa.int64()),
    ]
)


def reply_batch(records: Sequence[int], replies: Sequence[Reply]) -> pa.RecordBatch:
    """The `REPLIES` columns, after a `record` column that says which request each row answers."""
    columns = {field.name: pa.array(list(map(attrgetter(field.name), replies)), field.type) for field in REPLIES}
    return pa.record_batch({"record": pa.array(records, pa.int64()), **columns})
