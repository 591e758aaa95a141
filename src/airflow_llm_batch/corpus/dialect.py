"""How a CSV file is laid out: its delimiter, its header's line, and whether quotes enclose cells."""

from __future__ import annotations

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from airflow_llm_batch.corpus.files import ending
from airflow_llm_batch.corpus.names import fold
from airflow_llm_batch.corpus.records import Wanted
from airflow_llm_batch.corpus.spec import Corpus
from airflow_llm_batch.corpus.text import MAX_LINE_BYTES, repair
from airflow_llm_batch.domain.errors import CorpusError

log = logging.getLogger(__name__)

_ROWS_ARE_NO_TITLE = 4
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_SAMPLE_ROWS = 200
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"[^"]*+(?:""[^"]*+)*+"(?![^\t\r\n])')
_LINE_END = re.compile(r"[\r\n]+")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    padded: bool
    """Whether a space follows each delimiter, as when people type a file."""
    guessed: bool
    """Whether nothing but habit says that quotes enclose cells."""
    header: list[str]
    header_end: int
    """The number of lines up to the end of the header."""

    def reader(self, lines: Iterable[str]) -> Any:
        return _reader(lines, self.delimiter, self.quoted, self.padded)


@dataclass(frozen=True)
class _Row:
    line: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_dialect(lines: Sequence[str], corpus: Corpus, wanted: Wanted, uri: str) -> Dialect | None:
    """The layout under which a header names most of the wanted columns, or None for a file with no text."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE) if lines else None
    skipped = corpus.header_line - 1 if corpus.header_line else 1 if declared else 0
    tabbed = "tsv" in (ending(uri), (corpus.format or "").lower())
    candidates = corpus.delimiter or (declared and declared[1]) or ("\t" + _DELIMITERS if tabbed else _DELIMITERS)
    names = set(map(fold, wanted.names))
    best: tuple[tuple[int, ...], str, _Row] | None = None
    for delimiter in candidates:
        rows = list(islice(_rows(lines, skipped, delimiter, corpus.quoted is not False), _SAMPLE_ROWS))
        widths = Counter(len(row.cells) for row in rows)
        for row in rows[: 1 if corpus.header_line else _HEADER_WITHIN]:
            named = len(names.intersection(map(fold, row.cells)))
            # Among equals, a header is wide like the rows below it, and a title is not.
            score = (named, row.filled > 1 and 2 * widths[len(row.cells)] > len(rows))
            if best is None or score > best[0]:
                best = score, delimiter, row
    if best is None:
        if corpus.header_line and any(line.strip() for line in lines):
            raise CorpusError(f"{uri} has no header at line {corpus.header_line}. Check Corpus(header_line=).")
        return None
    _, delimiter, header = best
    _check_title(lines[skipped : header.line - 1], header, delimiter, uri)
    padded = len(header.cells) > 1 and all(cell[:1] == " " != cell[-1:] for cell in header.cells[1:])
    padded = padded and not header.cells[0].startswith(" ") and _all_padded(lines[header.end :], delimiter)
    quoted = corpus.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _uses_quotes(lines[header.line - 1 :], len(header.cells))
    names_found = [repair(cell) for cell in header.cells]
    return Dialect(delimiter, quoted is not False, padded, quoted is None, names_found, header.end)


def _check_title(lines: Sequence[str], header: _Row, delimiter: str, uri: str) -> None:
    """What stands above the header is passed over, unless it looks like rows."""
    above = list(_rows(lines, 0, delimiter, True))
    if sum(row.filled >= header.filled for row in above) >= _ROWS_ARE_NO_TITLE:
        raise CorpusError(
            f"In {uri}, line {header.line} looks like the header, but the lines above it look like rows. Add a "
            f"header at the top, or pass Corpus(header_line={header.line}) to leave them out."
        )
    if above:
        log.info("The header of %s is at line %d. The lines above it are left out.", uri, header.line)


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, padded: bool = False) -> Any:
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)


def _rows(lines: Sequence[str], start: int, delimiter: str, quoted: bool) -> Iterator[_Row]:
    """The rows that hold text. A line at which no row starts is passed over."""
    failures = 0
    while start < len(lines) and failures < _HEADER_WITHIN:
        reader = _reader((lines[n] for n in range(start, len(lines))), delimiter, quoted)
        try:
            cells = next(reader)
        except csv.Error:
            start, failures = start + 1, failures + 1
            continue
        if "".join(cells).strip():
            yield _Row(start + 1, start + reader.line_num, cells)
        start += reader.line_num


def _all_padded(lines: Sequence[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter that is outside quotes and has an unquoted value after it."""
    outside = " ".join("".join(lines[:_SAMPLE_ROWS]).split('"')[::2])
    return not re.search(rf"{re.escape(delimiter)}[^\s{re.escape(delimiter)}]", outside)


def _uses_quotes(lines: Sequence[str], width: int) -> bool | None:
    """Spreadsheets quote the cells of a TSV file, and databases do not. None if these lines fit both."""
    text = "".join(lines)
    unquoted = _QUOTED_CELL.sub("q", text)
    if width == 1 or _misfits(text, width) > _misfits(unquoted, width):
        return True
    return False if '"' in unquoted else None


def _misfits(text: str, width: int) -> int:
    return sum(line.count("\t") != width - 1 for line in _LINE_END.split(text) if line.strip())
