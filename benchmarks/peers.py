"""What we are measured against. Each function imports only what its own script would."""

from glob import glob
from pathlib import Path
from typing import Any

from benchmarks.workload import MAX_TOKENS, MODEL, ROLE, TEMPLATE, Triage

ROWS_IN_A_FILE = 50_000


def pandas_shard(corpus: str, folder: str, suffix: str) -> None:
    """The script that people write today."""
    import json

    import jinja2
    import pandas as pd

    frame, template = pd.read_parquet(corpus), jinja2.Template(TEMPLATE)
    for first in range(0, len(frame), ROWS_IN_A_FILE):
        with Path(folder, f"{first}.jsonl").open("w") as out:
            for row in frame.iloc[first : first + ROWS_IN_A_FILE].to_dict("records"):
                message = {"role": "user", "content": [{"type": "text", "text": template.render(**row) + suffix}]}
                body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": MAX_TOKENS, "messages": [message]}
                out.write(json.dumps({"recordId": f"{row['ticket_id']:011x}", "modelInput": body}) + "\n")


def pandas_collect(pattern: str, results: str) -> None:
    import json

    import pandas as pd

    rows = []
    for path in glob(pattern):
        with open(path) as lines:
            for line in lines:
                record = json.loads(line)
                text, usage = record["modelOutput"]["content"][0]["text"], record["modelOutput"]["usage"]
                answer = Triage.model_validate_json(text).model_dump()
                rows.append({"ticket_id": int(record["recordId"], 16), **answer, "text": text, **usage})
    pd.DataFrame(rows).to_parquet(results)


def duckdb_floor(corpus: str, folder: str, suffix: str) -> None:
    """The same lines into one file, with no ids, no de-duplication and no shards."""
    import duckdb

    line = f"""
        '{{"recordId":"' || printf('%011x', ticket_id) || '","modelInput":{{"anthropic_version":"bedrock-2023-05-31",'
        || '"max_tokens":{MAX_TOKENS},"messages":[{{"role":"user","content":[{{"type":"text","text":'
        || to_json('Triage this ticket.' || chr(10) || subject || chr(10) || body || $suffix) || '}}]}}]}}}}'
    """
    connection = duckdb.connect(config={"preserve_insertion_order": False, "autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")
    connection.execute(
        f"COPY (SELECT {line} FROM read_parquet($corpus)) TO $out (FORMAT csv, HEADER false, QUOTE '', ESCAPE '')",
        {"suffix": suffix, "corpus": corpus, "out": f"{folder}/all.jsonl"},
    )


def _inferer(bucket: str, number: int, folder: str) -> Any:
    from llmbo import StructuredBatchInferer

    class WithoutIam(StructuredBatchInferer):
        def _check_arn(self, role_arn: str) -> bool:
            return True  # the S3 server has no IAM

    return WithoutIam(Triage, MODEL, bucket, "us-east-1", f"part-{number}", ROLE, output_dir=folder)


def llmbo_shard(corpus: str, bucket: str, folder: str) -> int:
    """llmbo-bedrock does not shard or render, so it gets a loop and an f-string. Returns the number of files."""
    import pyarrow.parquet as pq
    from llmbo import ModelInput

    for number, batch in enumerate(pq.ParquetFile(corpus).iter_batches(ROWS_IN_A_FILE)):
        inputs = {
            f"{row['ticket_id']:011x}": ModelInput(
                messages=[{"role": "user", "content": f"Triage this ticket.\n{row['subject']}\n{row['body']}"}],
                max_tokens=MAX_TOKENS,
            )
            for row in batch.to_pylist()
        }
        inferer = _inferer(bucket, number, folder)
        inferer.prepare_requests(inputs)
        inferer.push_requests_to_s3()
    return number + 1


def llmbo_collect(bucket: str, files: int, folder: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(files):
        inferer = _inferer(bucket, number, folder)
        inferer.job_arn, inferer.job_status = "model-invocation-job/job", "Completed"
        inferer.download_results()
        inferer.load_results()
        rows = [{"ticket_id": int(row["recordId"], 16), **row["outputModel"].model_dump()} for row in inferer.instances]
        pq.write_table(pa.Table.from_pylist(rows), f"{folder}/{number}.parquet")
