"""Score each message's sentiment on Ray Serve. The model is deployed for the run, and removed after it.

Set LLM_BATCH_RAY_ADDRESS to use a cluster. Without it, Ray starts on the worker.
"""

import os

from airflow.sdk import DAG
from example_settings import DUCKDB, FOLDER, MESSAGES

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Scores, Table
from airflow_llm_batch.backends import RayServe

sentiment = Batch(
    corpus=Corpus(MESSAGES, key="id", keep=["text"]),
    prompt="{{ text }}",
    output=Scores(),
    backend=RayServe(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        address=os.environ.get("LLM_BATCH_RAY_ADDRESS"),
        batch_size=16,
    ),
    store=FOLDER / "sentiment",
)

with DAG("ray_serve", doc_md=__doc__, tags={"llm-batch"}):
    BatchTaskGroup("score", batch=sentiment, into=Table("ray_serve", uri=DUCKDB))
