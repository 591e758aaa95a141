"""Compares the columns of a batch with a table, and refuses what would go wrong. It changes nothing."""

from __future__ import annotations

import re
from dataclasses import replace

import pyarrow as pa

from airflow_llm_batch.domain.errors import WarehouseError
from airflow_llm_batch.warehouses.arrow_types import is_untyped, simplest
from airflow_llm_batch.warehouses.base import Column, Found, Warehouse
from airflow_llm_batch.warehouses.layout import Layout

# Comments hold what we know of a table that we created. Released tables carry these words, so they cannot change.
KEY_COMMENT = "Part of the key by which llm-batch loads this table."
UNTYPED_COMMENT = "llm-batch has seen no value of this column yet, so its type may change."

_INTEGER = re.compile(r"u?(tiny|small|big|huge)int|u?integer")
_DECIMAL = re.compile(r"(?:decimal|numeric)\((\d+), ?(\d+)\)")


def plan(warehouse: Warehouse, layout: Layout, existing: list[Found]) -> list[Column]:
    """How each column of the layout is to be written."""
    _check_names(warehouse, layout)
    by_name = {column.name.lower(): column for column in existing} | {column.name: column for column in existing}
    columns = [
        _column(warehouse, layout, at, by_name.get(name) or by_name.get(name.lower()))
        for at, name in enumerate(layout.schema.names)
    ]
    if existing:
        _check_key(columns, existing)
    return columns


def _check_names(warehouse: Warehouse, layout: Layout) -> None:
    seen: dict[str, str] = {}
    for name in layout.schema.names:
        check_name(warehouse, "column", name)
        if name.lower() in warehouse.reserved_names:
            raise WarehouseError(f"{warehouse.product} keeps the column name {name!r} for itself. Rename the column.")
        if name.lower() in seen:
            raise WarehouseError(
                f"The columns {seen[name.lower()]!r} and {name!r} would clash, since letter case does not count in a "
                "table. Rename one, or set prefix=."
            )
        seen[name.lower()] = name


def check_name(warehouse: Warehouse, what: str, name: str) -> None:
    if not name or "\0" in name:
        raise WarehouseError(f"{warehouse.product} cannot have a {what} called {name!r}. Rename it.")
    if warehouse.max_name_bytes and len(name.encode()) > warehouse.max_name_bytes:
        raise WarehouseError(
            f"The {what} name {name!r} is longer than the {warehouse.max_name_bytes} bytes that "
            f"{warehouse.product} allows. Shorten it."
        )


def _column(warehouse: Warehouse, layout: Layout, at: int, found: Found | None) -> Column:
    field = layout.schema.field(at)
    is_key, is_generated = field.name in layout.key, field.name in layout.generated
    wanted = warehouse.type_for(simplest(field.type))
    if wanted is None or (is_key and pa.types.is_nested(field.type)):
        raise WarehouseError(
            f"{warehouse.product} cannot hold the column {field.name!r}, of type {field.type}"
            + (", as a key. Choose another key." if is_key else ". Leave it out, or give it another type.")
        )
    column = Column(field, field.name, wanted, f"c{at}", is_key, is_generated)
    if found is None:
        return replace(column, is_new=True)
    if UNTYPED_COMMENT in (found.comment or "") and not pa.types.is_null(field.type):
        return replace(column, name=found.name, was_untyped=True)
    if not (
        found.type == wanted
        or pa.types.is_null(field.type)
        or (is_untyped(field.type) and warehouse.takes_untyped(found.type, field.type))
        or _takes_number(found.type.lower(), wanted.lower())
        or warehouse.takes(found.type, wanted, is_generated=is_generated)
    ):
        way_out = "set prefix= to write new columns" if is_generated else "give the corpus the table's type"
        raise WarehouseError(
            f"The column {found.name!r} is {found.type} in the table and {wanted} in this batch. "
            f"Change or drop the table's column, load into another table, or {way_out}."
        )
    return replace(column, name=found.name, type=found.type)


def _takes_number(found: str, wanted: str) -> bool:
    """A number that is too large fails the load, so only the types that would round one are refused."""
    if found in ("numeric", "double", "double precision") and wanted in ("real", "float"):
        return True
    has, needs = _DECIMAL.fullmatch(found), _DECIMAL.fullmatch(wanted)
    if _INTEGER.fullmatch(wanted):
        return bool(_INTEGER.fullmatch(found) or has or found == "numeric")
    return bool(needs and (found == "numeric" or (has and int(has[2]) >= int(needs[2]))))


def _check_key(columns: list[Column], existing: list[Found]) -> None:
    key = [column.name for column in columns if column.is_key]
    ours = {column.name for column in columns}
    theirs = [found.name for found in existing if KEY_COMMENT in (found.comment or "")]
    primary = [found for found in existing if found.in_primary_key]
    # A primary key that the table fills in itself, such as a serial number, says nothing about ours.
    if not theirs and not all(found.has_default and found.name not in ours for found in primary):
        theirs = [found.name for found in primary]
    if theirs and set(theirs) != set(key):
        raise WarehouseError(
            f"The table's key is {theirs} and this batch's is {key}. Set the corpus's key= to match, or load into "
            "another table."
        )
    if lacking := [column.name for column in columns if column.is_key and column.is_new]:
        raise WarehouseError(
            f"The table has no key column {lacking[0]!r}. Set the corpus's key= to a column that it has, or load into "
            "another table."
        )
