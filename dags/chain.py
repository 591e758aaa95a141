"""Find each message's topic, then draft a reply that uses it. The first group's results are the second's corpus."""

from airflow.sdk import DAG
from example_settings import BEDROCK_MODEL, DUCKDB, LAKE, LIMITS, MESSAGES, ROLE, TOPIC_PROMPT, TOPICS

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Prompt, Table
from airflow_llm_batch.backends import Bedrock

model = Bedrock(BEDROCK_MODEL, role_arn=ROLE)

with DAG("chain", doc_md=__doc__, tags={"llm-batch"}):
    topic = BatchTaskGroup(
        "topic",
        batch=Batch(
            corpus=Corpus(MESSAGES, key="id", keep=["text"]),
            prompt=TOPIC_PROMPT,
            output=TOPICS,
            backend=model,
            store=f"{LAKE}/llm-batch/topic",
            prefix="topic_",
            limits=LIMITS,
        ),
    )
    BatchTaskGroup(
        "reply",
        batch=Batch(
            corpus=Corpus(topic.results, key="id", keep=["text", "topic_answer"]),
            prompt=Prompt("Write a short, polite reply to this message about {{ topic_answer }}.\n\n{{ text }}"),
            backend=model,
            store=f"{LAKE}/llm-batch/reply",
            prefix="reply_",
            limits=LIMITS,
        ),
        into=Table("support_replies", uri=DUCKDB),
    )
