"""Answer questions from help articles, with a chat model in the worker and a template that shows it the articles."""

from airflow.sdk import DAG
from example_settings import DUCKDB, FOLDER, INCLUDE, QUESTIONS

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Limits, Prompt, Table
from airflow_llm_batch.backends import Local

answers = Batch(
    corpus=Corpus(QUESTIONS, key="id", keep=["question"]),
    prompt=Prompt("{{ question }}", documents="articles", max_tokens=48),
    backend=Local("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=INCLUDE / "templates" / "rag.jinja"),
    store=FOLDER / "questions",
    # A model this small now and then rambles past max_tokens. Such a row is loaded as `truncated`.
    limits=Limits(max_error_rate=0.5),
)

with DAG("local_rag", doc_md=__doc__, tags={"llm-batch"}):
    BatchTaskGroup("answer", batch=answers, into=Table("local_rag", uri=DUCKDB))
