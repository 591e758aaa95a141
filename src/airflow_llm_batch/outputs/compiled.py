"""The fastest path: a simple schema as a msgspec type, which decodes and validates in one pass.

It may turn down a valid reply, which then takes the slower path. It never accepts one that the slower path would not.
"""

from __future__ import annotations

from collections.abc import Container
from itertools import accumulate, chain
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa

from airflow_llm_batch.outputs.extraction import is_shallow, sole_span
from airflow_llm_batch.outputs.fields import can_be_struct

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
    def __init__(self, schema: dict[str, Any], null_when_absent: Container[str] | None) -> None:
        """Raises `ValueError` for a schema that says more than a msgspec type can.

        `null_when_absent` names a model's fields whose default is None. Without a model, every absent field is null.
        """
        self._decode = msgspec.json.Decoder(_struct(schema, null_when_absent)).decode

    def read(self, texts: list[str], columns: pa.Schema) -> tuple[list[pa.Array], list[int]]:
        """The columns of the rows that it accepts, and the numbers of the others."""
        decode = self._decode
        answers, others = [], []
        for row, text in enumerate(texts):
            try:
                if is_shallow(text):
                    answers.append(decode(text if text[0] == "{" else sole_span(text)))
                    continue
            except ValueError:
                pass
            others.append(row)
        return [_array(list(map(attrgetter(f"f{at}"), answers)), kind) for at, kind in enumerate(columns.types)], others


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_nested(kind):
        return pa.array(values, kind)
    nulls = pa.array([value is None for value in values]) if None in values else None
    if pa.types.is_struct(kind):
        names = (f"f{at}" for at in range(kind.num_fields))
        members = [
            _array([getattr(v, name, None) for v in values], f.type) for name, f in zip(names, kind, strict=True)
        ]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=nulls)
    lists = values if nulls is None else [value or () for value in values]
    offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
    return pa.ListArray.from_arrays(
        offsets, _array(list(chain.from_iterable(lists)), kind.value_type), kind, mask=nulls
    )


def _struct(schema: dict[str, Any], null_when_absent: Container[str] | None) -> Any:
    known = {"type", "properties", "required", "additionalProperties", *_NOTES}
    properties, required = schema.get("properties", {}), set(schema.get("required", ()))
    if schema.keys() - known or schema.get("additionalProperties") or required - set(properties):
        raise ValueError(schema)
    if not can_be_struct(list(properties)):
        raise ValueError(schema)
    fields: list[Any] = []
    for at, (name, part) in enumerate(properties.items()):
        optional = name not in required and (null_when_absent is None or name in null_when_absent)
        # The defaults of a nested model are not known here, so a reply that leaves one out takes the slower path.
        kind = _type(part, None if null_when_absent is None else ())
        fields.append((f"f{at}", kind, msgspec.field(name=name, default=None if optional else msgspec.NODEFAULT)))
    closed = "additionalProperties" in schema
    return msgspec.defstruct("Answer", fields, kw_only=True, gc=False, forbid_unknown_fields=closed)


def _type(schema: Any, null_when_absent: Container[str] | None) -> Any:
    if not isinstance(schema, dict):
        raise ValueError(schema)
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    if set(rest) == {"anyOf"} and rest["anyOf"][1:] == [{"type": "null"}]:
        return _type(rest["anyOf"][0], null_when_absent) | None
    if rest.get("type") == "object":
        return _struct(rest, null_when_absent)
    kind = str(rest.pop("type", None))
    if kind == "string" and set(rest) == {"enum"}:
        return Literal[tuple(rest["enum"])]
    python: Any = _PYTHON_TYPES.get(kind)
    if kind == "array":
        python = list.__class_getitem__(_type(rest.pop("items", None), null_when_absent))
    if python is None or rest.keys() - _CONSTRAINTS[kind].keys() or any(abs(x) >= 2**53 for x in rest.values()):
        raise ValueError(schema)
    constraints = {_CONSTRAINTS[kind][keyword]: value for keyword, value in rest.items()}
    if kind == "integer":
        if any(isinstance(bound, float) for bound in constraints.values()):
            raise ValueError(schema)
        constraints = {side: bound for side, bound in _INT64.items() if f"{side[0]}t" not in constraints} | constraints
    return Annotated[python, msgspec.Meta(**constraints)]
