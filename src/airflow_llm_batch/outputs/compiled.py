"""The fastest path: a flat schema as a msgspec type, which decodes and validates in one pass.

It may turn down a valid reply, which then takes the slower path. It never accepts one that the slower path would not.
"""

from __future__ import annotations

from collections.abc import Container
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa

from airflow_llm_batch.outputs.extraction import is_shallow

_NOTES = {"description", "examples"}
_BOUNDS = {"minimum": "ge", "exclusiveMinimum": "gt", "maximum": "le", "exclusiveMaximum": "lt"}
_CONSTRAINTS: dict[str, dict[str, str]] = {
    "string": {"minLength": "min_length", "maxLength": "max_length"},
    "array": {"minItems": "min_length", "maxItems": "max_length"},
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "boolean": {},
}
_PYTHON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_INT64 = {"ge": -(2**63), "le": 2**63 - 1}


class Compiled:
    def __init__(self, schema: dict[str, Any], null_when_absent: Container[str]) -> None:
        """Raises `ValueError` for a schema that says more than a msgspec type can."""
        known = {"type", "properties", "required", "additionalProperties", *_NOTES}
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        if schema.keys() - known or schema.get("additionalProperties") or not properties or required - set(properties):
            raise ValueError(schema)
        fields: list[Any] = []
        for at, (name, part) in enumerate(properties.items()):
            optional = name not in required and name in null_when_absent
            fields.append(
                (f"f{at}", _type(part), msgspec.field(name=name, default=None if optional else msgspec.NODEFAULT))
            )
        closed = "additionalProperties" in schema
        answer = msgspec.defstruct("Answer", fields, kw_only=True, gc=False, forbid_unknown_fields=closed)
        self._decode = msgspec.json.Decoder(answer).decode

    def read(self, texts: list[str], columns: pa.Schema) -> tuple[list[pa.Array], list[int]]:
        """The columns of the rows that it accepts, and the numbers of the others."""
        decode = self._decode
        answers, others = [], []
        for row, text in enumerate(texts):
            try:
                if is_shallow(text):
                    answers.append(decode(text))
                    continue
            except ValueError:
                pass
            others.append(row)
        getters = (attrgetter(f"f{at}") for at in range(len(columns)))
        return [
            pa.array(list(map(get, answers)), kind) for get, kind in zip(getters, columns.types, strict=True)
        ], others


def _type(schema: Any) -> Any:
    if not isinstance(schema, dict):
        raise ValueError(schema)
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    if set(rest) == {"anyOf"} and rest["anyOf"][1:] == [{"type": "null"}]:
        return _type(rest["anyOf"][0]) | None
    kind = str(rest.pop("type", None))
    if kind == "string" and set(rest) == {"enum"}:
        return Literal[tuple(rest["enum"])]
    python: Any = list.__class_getitem__(_type(rest.pop("items", None))) if kind == "array" else _PYTHON_TYPES.get(kind)
    if python is None or rest.keys() - _CONSTRAINTS[kind].keys() or any(abs(x) >= 2**53 for x in rest.values()):
        raise ValueError(schema)
    constraints = {_CONSTRAINTS[kind][keyword]: value for keyword, value in rest.items()}
    if kind == "integer":
        if any(isinstance(bound, float) for bound in constraints.values()):
            raise ValueError(schema)
        constraints = {side: bound for side, bound in _INT64.items() if f"{side[0]}t" not in constraints} | constraints
    return Annotated[python, msgspec.Meta(**constraints)]
