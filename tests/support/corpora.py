"""Reading a whole corpus as the shard step does, for tests that look at its rows."""

import io
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_batch.backends.connections import DefaultConnections
from airflow_llm_batch.corpus.reading import Survey, read, survey
from airflow_llm_batch.corpus.spec import Corpus
from airflow_llm_batch.corpus.types import conform, unify
from airflow_llm_batch.prompts.rows import RowTemplate
from airflow_llm_batch.prompts.spec import Prompt


@dataclass
class Read:
    kept: pa.Table
    texts: list
    errors: list
    rejects: list
    repaired: int
    chunks: list

    def column(self, name):
        return self.kept[name].to_pylist()


def through_parquet(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return pq.ParquetFile(buffer).read()


def read_all(source, template="{{ text }}", connections=None, **options):
    """`source` is a `Corpus`, or the URI for one with these options."""
    corpus = source if isinstance(source, Corpus) else Corpus(source, **options)
    rows = RowTemplate(template if isinstance(template, Prompt) else Prompt(template))
    connections = connections or DefaultConnections()
    found = survey(corpus, rows.fields, connections, optional=rows.optional)
    found = msgspec.json.decode(msgspec.json.encode(found), type=Survey)
    chunks = list(read(corpus, found, found.pieces, rows.fields, connections))
    tables = [through_parquet(chunk.kept) for chunk in chunks]
    assert [table.schema for table in tables] == [chunk.kept.schema for chunk in chunks]
    schema = unify(table.schema for table in tables)
    rendered = [rows.render(chunk.fields, len(chunk.kept)) for chunk in chunks]
    return Read(
        kept=pa.concat_tables([schema.empty_table(), *(conform(table, schema) for table in tables)]),
        texts=[text for part in rendered for text in part.text.to_pylist()],
        errors=[error for part in rendered for error in part.errors.to_pylist()],
        rejects=[reject for chunk in chunks for reject in chunk.rejects],
        repaired=sum(chunk.repaired for chunk in chunks),
        chunks=chunks,
    )


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
