"""The fast path for JSONL: lines that are all valid objects with no member but those already seen.

It builds no value of a column that is not wanted. Any other lines are turned down, and take the plain path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec

from airflow_llm_batch.corpus.inference import MAX_DEPTH, MAX_MEMBERS, parse_number
from airflow_llm_batch.corpus.names import fold
from airflow_llm_batch.prompts.values import Column


class UniformLines:
    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = tuple(wanted)
        self._decode: Callable[[bytes], Any] | None = None
        self._getters: dict[str, Callable[[Any], Any]] = {}
        self.members: list[str] = []

    def learn(self, members: Iterable[str]) -> None:
        """Expect these members too."""
        self.members = list(dict.fromkeys([*self.members, *members]))[: MAX_MEMBERS + 1]
        self._decode = None
        places = {name: [n for n, m in enumerate(self.members) if fold(m) == fold(name)] for name in self._wanted}
        if len(self.members) > MAX_MEMBERS or any(len(found) > 1 for found in places.values()):
            return
        self._getters = {name: attrgetter(f"f{found[0]}") for name, found in places.items() if found}
        used = {found[0] for found in places.values() if found}
        fields: list[Any] = [
            (f"f{n}", Any if n in used else msgspec.Raw, msgspec.field(name=member, default=msgspec.UNSET))
            for n, member in enumerate(self.members)
        ]
        try:
            row = msgspec.defstruct("Row", fields, gc=False, forbid_unknown_fields=True)
        except ValueError:  # a name with a quote or a control character in it
            return
        self._decode = msgspec.json.Decoder(row, float_hook=parse_number).decode

    def read(self, lines: list[bytes]) -> dict[str, Column] | None:
        """The wanted columns that these lines have, or None if some line needs a closer look."""
        if self._decode is None:
            return None
        try:
            rows = list(map(self._decode, lines))
            columns = {name: _column(list(map(get, rows))) for name, get in self._getters.items()}
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        return {name: values for name, values in columns.items() if values is not None}


def _column(values: list[Any]) -> list[Any] | None:
    kinds = set(map(type, values))
    if kinds & {dict, list}:
        _check_depth(values)
    if msgspec.UnsetType not in kinds:
        return values
    return [None if value is msgspec.UNSET else value for value in values] if len(kinds) > 1 else None


def _check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        nested = [value.values() if type(value) is dict else value for value in level if type(value) in (dict, list)]
        if not (level := list(chain.from_iterable(nested))):
            return
    raise RecursionError
