"""Run any prompt over a corpus, with no code: press **Trigger**, fill in the form, and open the run's **Batch report**.

Tick **Plan only** to see the rows, tokens and cost first. Running the same form again buys nothing.
"""

import os
from pathlib import Path

from airflow.sdk import DAG, Param
from example_settings import (
    BEDROCK_MODEL,
    FOLDER,
    INCLUDE,
    LAKE,
    LOCAL_MODEL,
    POLL_SECONDS,
    ROLE,
    SAGEMAKER_MODEL,
    TOPICS,
)

from airflow_llm_batch import Batch, BatchTaskGroup, Corpus, Labels, Limits, Prompt, Scores, Table
from airflow_llm_batch.backends import Bedrock, Local, OpenAICompatible, SageMaker
from airflow_llm_batch.domain.errors import ConfigError

# Whoever may trigger this DAG can read, in the report, any corpus that the form accepts.
DATA = INCLUDE / "data"
ROOTS = os.environ.get("LLM_BATCH_FORM_ROOTS", f"{DATA},{LAKE}").split(",")

BACKENDS = {
    "bedrock": "Amazon Bedrock batch inference",
    "sagemaker": "Amazon SageMaker batch transform",
    "local": "On the worker, with transformers",
    "server": "An OpenAI-compatible server (the connection llm_server)",
}
ANSWERS = {
    "labels": "One of the labels",
    "schema": "Fields that fit the JSON Schema",
    "text": "Free text",
    "scores": "A classifier's score for each class",
}
SCHEMA = {
    "type": "object",
    "properties": {"urgent": {"type": "boolean"}, "summary": {"type": "string"}},
    "required": ["urgent", "summary"],
}


def field(section: str | None, title: str, default: object, help_text: str, **rules: object) -> Param:
    return Param(default, title=title, description_md=help_text, **rules, **({"section": section} if section else {}))


def names(section: str, title: str, default: list[str], help_text: str) -> Param:
    return field(section, title, default, help_text, type=["null", "array"], items={"type": "string"})


def choice(section: str, title: str, options: dict[str, str], help_text: str) -> Param:
    return field(section, title, next(iter(options)), help_text, type="string", enum=[*options], values_display=options)


# The fields with no section are those that show when the form opens.
FIRST, ROWS, ANSWER, MODEL, RUN = None, "Rows", "Answer", "Model", "Budget and table"
OPTIONAL_TEXT = ["null", "string"]
FORM = {
    "corpus": field(
        FIRST,
        "Corpus",
        "support_messages.jsonl",
        f"CSV, JSONL or Parquet: a file, folder or glob in **include/data**, or under **{ROOTS[-1]}**.",
        type="string",
        minLength=1,
    ),
    "prompt": field(
        FIRST,
        "Prompt",
        "A customer wrote: {{ text }}\n\nWhat is this message about?",
        "**{{ column }}** stands for that column of each row. The labels or the schema are added for you.",
        type="string",
        format="multiline",
        minLength=1,
    ),
    "plan_only": field(
        FIRST, "Plan only", False, "Show the rows, tokens and cost, and buy nothing.", type=["null", "boolean"]
    ),
    "key": field(ROWS, "Key", "id", "The column that identifies a row. Empty numbers the rows.", type=OPTIONAL_TEXT),
    "keep": names(ROWS, "Columns to keep", ["text"], "Copied into the results. One on each line."),
    "row_limit": field(ROWS, "Row limit", None, "Read only this many rows.", type=["null", "integer"], minimum=1),
    "answer": choice(ANSWER, "Kind of answer", ANSWERS, "An answer that does not fit is marked, never guessed."),
    "labels": names(ANSWER, "Labels", [*TOPICS.labels], "For *One of the labels*. One on each line."),
    "schema": field(ANSWER, "JSON Schema", SCHEMA, "For *Fields*. Each becomes a column.", type=["null", "object"]),
    "max_tokens": field(ANSWER, "Longest answer", 64, "In tokens.", type="integer", minimum=1),
    "backend": choice(MODEL, "Back end", BACKENDS, "In the example stack, AWS is simulated and costs nothing."),
    "model": field(
        MODEL,
        "Model",
        None,
        f"By default {BEDROCK_MODEL} on Bedrock, {SAGEMAKER_MODEL} on SageMaker and {LOCAL_MODEL} on the worker.",
        type=OPTIONAL_TEXT,
    ),
    "budget": field(
        RUN,
        "Budget in dollars",
        5,
        "A run that is expected to cost more buys nothing. Leave it empty where the price is unknown, as on SageMaker.",
        type=["null", "number"],
        minimum=0,
    ),
    "table": field(
        RUN,
        "Table",
        "form_results",
        "Upserted by key, through the connection **warehouse**. Empty keeps the results as Parquet only.",
        type=OPTIONAL_TEXT,
    ),
}


def corpus_address(typed: str) -> str:
    """What was typed, if it lies under one of ROOTS."""
    address = typed.strip()
    if "://" not in address:
        address = str((DATA / address).resolve())
    roots = [root.rstrip("/") if "://" in root else str(Path(root).resolve()) for root in ROOTS]
    # fsspec reads "a::b" as a chain of file systems.
    if "::" in address or ".." in address.split("/") or not any(f"{address}/".startswith(f"{r}/") for r in roots):
        raise ConfigError(
            f"The form reads corpora only under {' and '.join(roots)}, and {typed!r} is elsewhere. "
            "Move the file, or add its folder to LLM_BATCH_FORM_ROOTS."
        )
    return address


def backend(name: str, model: str) -> Bedrock | SageMaker | Local | OpenAICompatible:
    if name == "bedrock":
        return Bedrock(model or BEDROCK_MODEL, role_arn=ROLE, aws_conn_id="aws_default")
    if name == "sagemaker":
        return SageMaker(model or SAGEMAKER_MODEL, instance_type="ml.m5.xlarge", aws_conn_id="aws_default")
    if name == "local":
        return Local(model or LOCAL_MODEL)
    if not model:
        raise ConfigError("Fill in Model with the name that the server knows it by.")
    return OpenAICompatible(model, conn_id="llm_server")


def output(form: dict) -> object:
    if form["answer"] == "labels":
        return Labels(lines(form["labels"]))
    return {"schema": form["schema"] or {}, "text": str, "scores": Scores()}[form["answer"]]


def lines(typed: list[str] | None) -> list[str]:
    return [line.strip() for line in typed or () if line.strip()]


# Airflow renders nothing that these two functions return, so what was typed meets only the prompt's own sandbox.
def batch(context: dict) -> Batch:
    form = context["params"]
    address = corpus_address(form["corpus"])
    return Batch(
        corpus=Corpus(
            address,
            key=(form["key"] or "").strip() or None,
            keep=lines(form["keep"]),
            limit=form["row_limit"],
            conn_id="aws_default" if address.startswith("s3://") else None,
        ),
        prompt=Prompt(form["prompt"], max_tokens=form["max_tokens"]),
        output=output(form),
        backend=backend(form["backend"], (form["model"] or "").strip()),
        store=f"{LAKE}/llm-batch/form" if form["backend"] in ("bedrock", "sagemaker") else FOLDER / "form",
        limits=Limits(max_cost_usd=form["budget"], poll_seconds=POLL_SECONDS),
    )


def table(context: dict) -> Table | None:
    name = (context["params"]["table"] or "").strip()
    return Table(name, conn_id="warehouse") if name else None


with DAG("form", params=FORM, is_paused_upon_creation=False, doc_md=__doc__, tags={"llm-batch"}):
    BatchTaskGroup("batch", batch=batch, into=table, plan_only=lambda context: bool(context["params"]["plan_only"]))
