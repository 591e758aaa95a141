"""Finding the column that a name means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from airflow_llm_batch.domain.errors import CorpusError, suggest


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The same for " Ticket ID" and "ticket_id"."""
    return "_".join(re.findall(r"\w+", unicodedata.normalize("NFKC", name).casefold())) or name


def find_columns(wanted: Iterable[str], columns: Sequence[str], where: str) -> dict[str, int]:
    """The position of each wanted name that `columns` has: spelled exactly, or else in another case or spacing."""
    found = {}
    for name in wanted:
        matches = [n for n, column in enumerate(columns) if column == name]
        matches = matches or [n for n, column in enumerate(columns) if fold(column) == fold(name)]
        if len(matches) > 1:
            spellings = " and ".join(repr(columns[n]) for n in matches[:4])
            raise CorpusError(
                f"In {where}, {name!r} could mean more than one column: {spellings}. "
                "Spell the name exactly, or rename one of them."
            )
        if matches:
            found[name] = matches[0]
    return found


def missing_column(name: str, known: Iterable[str], where: str = "The corpus") -> CorpusError:
    columns = [column for column in known if column]
    shown = ", ".join(repr(column[:60]) for column in columns[:30]) + (", ..." if len(columns) > 30 else "")
    hint = suggest(name, (column for column in columns if len(column) < 200))
    return CorpusError(f"{where} has no column {name!r}.{hint}" + (f" Its columns are {shown}." if columns else ""))
