"""Pydantic models: the schema that one stands for, and its instances as plain values."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, PydanticUndefinedAnnotation, PydanticUserError, RootModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema, to_jsonable_python

from airflow_llm_batch.domain.errors import ConfigError

_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
# What a core schema may hold if the JSON Schema is to say it all. Anything else, or anything newer, counts as more.
_PLAIN_TYPES = {
    *("model", "model-fields", "model-field", "default", "nullable", "list"),
    *("str", "int", "float", "bool", "literal", "enum"),
}
_PLAIN_SETTINGS = {
    *("type", "schema", "items_schema", "fields", "cls", "config", "ref", "metadata", "model_name", "default"),
    *("default_factory", "computed_fields", "expected", "members", "sub_type"),
    *("ge", "gt", "le", "lt", "min_length", "max_length"),
}
_ALREADY_PLAIN = {str, int, float, bool, type(None)}
_PLAIN_CONFIG = {"title", "extra_fields_behavior"}


class _Generator(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> dict[str, Any]:
        # Pydantic's own is "a number or a string", with a pattern that differs from release to release.
        written: Mapping[str, Any] = schema
        step = {"multipleOf": float(f"1e-{schema['decimal_places']}")} if "decimal_places" in schema else {}
        bounds = {keyword: float(written[name]) for name, keyword in _BOUNDS.items() if name in written}
        return {"type": "number", "format": "decimal", **step, **bounds}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> dict[str, Any]:
        # A model is not told the defaults, so one that JSON cannot hold is no obstacle.
        return self.generate_inner(schema["schema"])


def schema_of(model: Any) -> dict[str, Any]:
    try:
        return dict(model.model_json_schema(schema_generator=_Generator))
    except (PydanticUserError, PydanticUndefinedAnnotation, AttributeError) as error:
        raise ConfigError(f"The output model {model.__name__} has no JSON Schema: {error}") from error


@lru_cache(maxsize=256)
def attributes(model: Any) -> dict[str, str]:
    """The attribute behind each property of the model's schema."""
    fields = getattr(model, "__pydantic_fields__", None) or getattr(model, "model_fields", None)
    if fields is None:
        return (
            {field.name: field.name for field in dataclasses.fields(model)} if dataclasses.is_dataclass(model) else {}
        )
    by_alias = getattr(model, "model_config", {}).get("validate_by_alias", True)
    return {(by_alias and _alias(field.validation_alias)) or name: name for name, field in fields.items()}


def _alias(alias: str | AliasPath | AliasChoices | None) -> str | None:
    if isinstance(alias, AliasChoices):
        return next((str(path[0]) for path in alias.convert_to_aliases() if len(path) == 1), None)
    return alias if isinstance(alias, str) else None


def plain(value: Any) -> Any:
    """A validated value in the shape of its schema. `model_dump` would follow serializers and their aliases."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, str | int | float | Decimal | date | time):
        return value
    if isinstance(value, list | tuple | deque):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Mapping):
        return {str(plain(name)): plain(item) for name, item in value.items()}
    if isinstance(value, RootModel):
        return plain(value.root)
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        fields = {name: plain(getattr(value, attribute)) for name, attribute in attributes(value.__class__).items()}
        extra = getattr(value, "__pydantic_extra__", None)
        return fields | plain(extra) if extra else fields
    return to_jsonable_python(value)


def adds_nothing(model: Any) -> bool:
    """Whether the model takes every answer that fits its schema, as it is: no validators, hooks or clean-ups."""
    return not _customised(model.__pydantic_core_schema__)


def _customised(node: Mapping[str, Any]) -> bool:
    metadata = node.get("metadata", {})
    said = {name for name, value in node.items() if value is not None and value is not False}
    if node["type"] not in _PLAIN_TYPES or said - _PLAIN_SETTINGS or node.get("config", {}).keys() - _PLAIN_CONFIG:
        return True
    # These can make the schema say less than the model demands.
    if metadata.get("pydantic_js_annotation_functions") or metadata.get("pydantic_js_extra"):
        return True
    if node["type"] == "model" and _rewrites_schema(node["cls"]):
        return True
    inside = [node[name] for name in ("schema", "items_schema") if name in node]
    return any(map(_customised, [*inside, *node.get("fields", {}).values()]))


def _rewrites_schema(model: Any) -> bool:
    hooks = {"__get_pydantic_json_schema__", "model_json_schema"}
    own = any(hooks & vars(base).keys() for base in model.__mro__ if base is not BaseModel)
    return own or bool(model.model_config.get("json_schema_extra"))


def null_when_absent(model: Any) -> set[str]:
    """The properties whose default is None."""
    return {name for name, attribute in attributes(model).items() if model.model_fields[attribute].default is None}
