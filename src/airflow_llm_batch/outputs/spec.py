"""What a user may pass as `output=`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any

from airflow_llm_batch.domain.errors import ConfigError
from airflow_llm_batch.domain.requests import OutputSpec
from airflow_llm_batch.outputs.normal_form import normal_form


@dataclass(frozen=True, init=False)
class Labels:
    """The answer is exactly one of these labels. An `Enum` class stands for its values."""

    labels: tuple[str, ...]

    def __init__(self, labels: Iterable[str] | type[Enum]) -> None:
        if isinstance(labels, Set):
            raise ConfigError("Labels needs a list, not a set: a changing order would buy every answer again.")
        if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
            raise ConfigError(f"Labels needs a list, as in Labels(['spam', 'ham']), not {labels!r}.")
        names = [label.value if isinstance(label, Enum) else label for label in labels]
        for name in names:
            if not isinstance(name, str) or name.strip().splitlines() != [name]:
                raise ConfigError(f"Each label must be one line of text with no spaces around it, not {name!r}.")
        if len(names) < 2:
            raise ConfigError(f"Labels needs at least two labels to choose from, and got {len(names)}.")
        if repeated := _repeated(names):
            raise ConfigError(f"The label {repeated!r} is listed twice, letter case aside. Remove one.")
        object.__setattr__(self, "labels", tuple(map(str, names)))


@dataclass(frozen=True)
class Scores:
    """The answer is a classifier's best class, with its score for every class."""


@dataclass(frozen=True)
class Embedding:
    """The answer is a vector."""


def describe(output: object) -> OutputSpec:
    """Turn an `output=` into plain data, or refuse it."""
    if output is str:
        return OutputSpec("text")
    if isinstance(output, Labels):
        return OutputSpec("labels", labels=output.labels)
    if isinstance(output, Scores):
        return OutputSpec("scores")
    if isinstance(output, Embedding):
        return OutputSpec("embedding")
    if isinstance(output, Mapping):
        return _describe_schema(dict(output))
    if is_model(output):
        from airflow_llm_batch.outputs.models import schema_of

        return _describe_schema(schema_of(output))
    raise ConfigError(
        "output= must be str, Labels([...]), Scores(), Embedding(), a Pydantic 2 model class or a JSON Schema dict, "
        f"not {output!r:.100}."
    )


def is_model(output: object) -> bool:
    return isinstance(output, type) and hasattr(output, "model_json_schema")


def _describe_schema(written: dict[str, Any]) -> OutputSpec:
    import jsonschema_rs

    try:
        written = json.loads(json.dumps(written, allow_nan=False, ensure_ascii=False).encode())
        # Only the drafts' own meta-schemas are built in, so any other would have to be fetched.
        if "json-schema.org/draft" not in str(written.get("$schema")):
            written.pop("$schema", None)
        jsonschema_rs.meta.validate(written)
        schema = normal_form(written)
        jsonschema_rs.Draft202012Validator(schema)
    except jsonschema_rs.ValidationError as error:
        place = "/".join(map(str, error.instance_path)) or "its root"
        raise ConfigError(f"The output schema is not valid JSON Schema, at {place}: {error.message:.300}") from None
    except RecursionError:
        raise ConfigError("The output schema is nested too deeply. Use $ref for a type that holds itself.") from None
    except (TypeError, ValueError, jsonschema_rs.ReferencingError) as error:
        raise ConfigError(f"The output schema is not valid JSON Schema: {error}") from None

    if schema.get("type") != "object":
        raise ConfigError(
            'The output schema must describe an object, as in {"type": "object", "properties": {...}}, because each '
            "field becomes a column. Put a list or a single value in a field."
        )
    fields = list(schema.get("properties", ()))
    for name in fields:
        if not name or name.lower() in ("llm_status", "llm_error"):
            raise ConfigError(f"The output field {name!r} cannot be the name of an answer column. Rename it.")
    if repeated := _repeated(fields):
        raise ConfigError(f"Two output fields are called {repeated!r}, letter case aside. Rename one.")
    return OutputSpec("json", schema=schema)


def _repeated(names: list[str]) -> str | None:
    counts = Counter(name.casefold() for name in names)
    return next((name for name in names if counts[name.casefold()] > 1), None)
