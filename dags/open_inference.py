"""Answer questions from help articles on MLServer or Seldon Core 2, whose chat template takes the documents.

include/mlserver has a server to try it with. LLM_BATCH_MLSERVER_URL is its address.
"""

import os

from airflow.sdk import DAG
from example_settings import DUCKDB, FOLDER, QUESTIONS

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Limits, Prompt, Table
from airflow_llm_batch.backends import OpenInference

answers = Batch(
    corpus=Corpus(QUESTIONS, key="id", keep=["question"]),
    prompt=Prompt("{{ question }}", documents="articles", max_tokens=48),
    backend=OpenInference("chat-custom", url=os.environ.get("LLM_BATCH_MLSERVER_URL", "http://127.0.0.1:8080")),
    store=FOLDER / "questions",
    # A model this small now and then rambles past max_tokens. Such a row is loaded as `truncated`.
    limits=Limits(max_error_rate=0.5),
)

with DAG("open_inference", doc_md=__doc__, tags={"llm-batch"}):
    BatchTaskGroup("answer", batch=answers, into=Table("open_inference", uri=DUCKDB))
