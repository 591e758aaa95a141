"""The `load` step: a run's results into a warehouse table."""

from __future__ import annotations

import logging
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from airflow_llm_batch.steps.session import Session
from airflow_llm_batch.steps.summary import result_paths
from airflow_llm_batch.store import parquet
from airflow_llm_batch.warehouses import loading
from airflow_llm_batch.warehouses.spec import Table

log = logging.getLogger(__name__)


def load(session: Session, into: Table) -> loading.Loaded:
    run = session.run

    def parts() -> Iterator[pa.RecordBatch]:
        for path in result_paths(run):
            for table in parquet.row_groups(run.files, path):
                yield from table.cast(session.layout.schema).to_batches()

    def stage(source: Path) -> str:
        path = run.path(f"load/{secrets.token_hex(4)}/{source.name}")
        with run.files.writing(path) as draft:
            shutil.copyfile(source, draft)
        return f"{run.files.uri}/{path}"

    with session.step("load"):
        on_s3 = run.address.startswith("s3://")
        loaded = loading.load(into, session.layout, parts, session.connections, stage if on_s3 else None)
        message = f"Loaded {loaded.rows:,} rows into {into.name}."
        if loaded.replaced or loaded.shortened:
            message += (
                f" To fit it, {loaded.replaced:,} values had NUL replaced by U+FFFD, and {loaded.shortened:,} were "
                f"shortened; they are whole at {run.results_uri}."
            )
        log.info("%s", message)
        session.note("load", "done", message)
        return loaded
