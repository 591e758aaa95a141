"""Find the topic of a few messages on vLLM, llama.cpp or TGI.

The connection `llm_server` holds the server's address, and its key as the password. LLM_BATCH_SERVED_MODEL is the
name that the server knows the model by.
"""

import os

from airflow.sdk import DAG
from example_settings import DUCKDB, FOLDER, MESSAGES, TOPIC_PROMPT, TOPICS

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Table
from airflow_llm_batch.backends import OpenAICompatible

topics = Batch(
    corpus=Corpus(MESSAGES, key="id", keep=["text"], limit=12),
    prompt=TOPIC_PROMPT,
    output=TOPICS,
    backend=OpenAICompatible(os.environ.get("LLM_BATCH_SERVED_MODEL", "smollm2"), conn_id="llm_server"),
    store=FOLDER / "topic",
)

with DAG("openai_compatible", doc_md=__doc__, tags={"llm-batch"}):
    BatchTaskGroup("classify", batch=topics, into=Table("openai_compatible", uri=DUCKDB))
