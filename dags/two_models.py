"""An LLM on Bedrock and a fine-tuned classifier on SageMaker read one corpus side by side, into one table.

Each batch has a prefix, and writes only its own columns. The table is reached through the connection `warehouse`.
"""

import os
from datetime import UTC, datetime

from airflow.sdk import DAG
from example_settings import BEDROCK_MODEL, LAKE, LIMITS, MESSAGES, ROLE, SAGEMAKER_MODEL, TOPIC_PROMPT, TOPICS

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Scores, Table
from airflow_llm_batch.backends import Bedrock, SageMaker

# With no key=, a row is known by its file and number, so any file with a `text` column will do.
messages = Corpus(os.environ.get("LLM_BATCH_CORPUS", MESSAGES), keep=["text"])
table = Table("support_messages", conn_id="warehouse")

topic = Batch(
    corpus=messages,
    prompt=TOPIC_PROMPT,
    output=TOPICS,
    backend=Bedrock(BEDROCK_MODEL, role_arn=ROLE),
    store=f"{LAKE}/llm-batch/topic",
    prefix="topic_",
    limits=LIMITS,
)

sentiment = Batch(
    corpus=messages,
    prompt="{{ text }}",
    output=Scores(),
    backend=SageMaker(SAGEMAKER_MODEL, instance_type="ml.m5.xlarge"),
    store=f"{LAKE}/llm-batch/sentiment",
    prefix="sentiment_",
    limits=LIMITS,
)

with DAG(
    "two_models", schedule="@daily", start_date=datetime(2026, 1, 1, tzinfo=UTC), doc_md=__doc__, tags={"llm-batch"}
):
    BatchTaskGroup("topic", batch=topic, into=table)
    BatchTaskGroup("sentiment", batch=sentiment, into=table)
