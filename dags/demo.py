"""What `make demo` runs: 120 support messages into a DuckDB table, once for each of three back ends."""

from airflow.sdk import DAG
from example_settings import (
    BEDROCK_MODEL,
    DUCKDB,
    FOLDER,
    LAKE,
    LIMITS,
    LOCAL_MODEL,
    MESSAGES,
    ROLE,
    SAGEMAKER_MODEL,
    TOPIC_PROMPT,
    TOPICS,
)

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Scores, Table
from airflow_llm_batch.backends import Bedrock, Local, Price, SageMaker

messages = Corpus(MESSAGES, key="id", keep=["text"])

local = Batch(corpus=messages, prompt=TOPIC_PROMPT, output=TOPICS, backend=Local(LOCAL_MODEL), store=FOLDER / "demo")

bedrock = Batch(
    corpus=messages,
    prompt=TOPIC_PROMPT,
    output=TOPICS,
    backend=Bedrock(BEDROCK_MODEL, role_arn=ROLE),
    store=f"{LAKE}/llm-batch/demo",
    limits=LIMITS,
)

sagemaker = Batch(
    corpus=messages,
    prompt="{{ text }}",
    output=Scores(),
    backend=SageMaker(SAGEMAKER_MODEL, instance_type="ml.m5.xlarge", price=Price(instance_hour=0.23)),
    store=f"{LAKE}/llm-batch/demo",
    limits=LIMITS,
)

for name, batch in {"local": local, "bedrock": bedrock, "sagemaker": sagemaker}.items():
    with DAG(f"demo_{name}", doc_md=__doc__, tags={"llm-batch"}):
        BatchTaskGroup("classify", batch=batch, into=Table(f"demo_{name}", uri=DUCKDB))
