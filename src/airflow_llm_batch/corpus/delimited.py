"""CSV and TSV files. Every value is text, exactly as written."""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, islice

import pyarrow as pa

from airflow_llm_batch.corpus.dialect import Dialect, find_dialect
from airflow_llm_batch.corpus.files import Source, partitions
from airflow_llm_batch.corpus.names import find_columns, missing_column
from airflow_llm_batch.corpus.records import CHUNK_BYTES, CHUNK_ROWS, EXCERPT_CHARS, Records, Reject, Wanted
from airflow_llm_batch.corpus.spec import Corpus
from airflow_llm_batch.corpus.text import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    TOO_LONG,
    LongLine,
    line_blocks,
    repair,
    utf8_blocks,
)
from airflow_llm_batch.domain.errors import CorpusError

HEADER_HINT = "If those are not its column names, add a header or pass Corpus(header_line=) or Corpus(delimiter=)."
_SAMPLE_LINES = 2000
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)


class _Overflow(Exception):
    """The row being read is past the limit."""


class _Cut(str):
    """The start of a line that is past the limit."""


class _Lines:
    """A file's lines. Those of the current row can be put back, so that an unclosed quote costs one line."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self._blocks = line_blocks(utf8_blocks(source, encoding), source.uri)
        self._uri = source.uri
        self._ahead: deque[str] = deque()
        self._spare = 4 * MAX_LINE_BYTES
        self.row: list[str] = []
        self.size = 0
        self.before = 0

    def sample(self) -> list[str]:
        """The first lines. If it can be helped, they do not end inside quotes."""
        while not self._ahead and self._fill():
            pass
        self._fill()  # what follows the last LF comes as a block of its own
        lines = list(islice(self._ahead, _SAMPLE_LINES))
        if len(lines) == _SAMPLE_LINES or sum(map(len, lines)) >= BLOCK_BYTES // 4:
            quotes = list(accumulate(line.count('"') for line in lines))
            closed = next((n for n in range(len(lines), len(lines) // 2, -1) if quotes[n - 1] % 2 == 0), None)
            return lines[:closed]
        return lines

    def start_row(self) -> None:
        self.before += len(self.row)
        self.row, self.size = [], 0

    def keep_first(self) -> None:
        self._ahead.extendleft(reversed(self.row[1:]))
        self._spare -= self.size - len(self.row[0]) + 16 * (len(self.row) - 1)
        del self.row[1:]
        if self._spare < 0:
            raise CorpusError(
                f"{self._uri} has many quotes that are never closed, the latest at line {self.before + 1}. "
                "If its quotes are ordinary text, pass Corpus(quoted=False)."
            )

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        while not self._ahead:
            if not self._fill():
                raise StopIteration
        line = self._ahead.popleft()
        self.row.append(line)
        self.size += len(line)
        if self.size + 64 * len(self.row) > MAX_LINE_BYTES or type(line) is _Cut:
            raise _Overflow
        return line

    def _fill(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        text = block.decode(errors="surrogateescape")
        self._ahead.extend([_Cut(text)] if isinstance(block, LongLine) else io.StringIO(text, newline=""))
        self._spare += len(block)
        return True


def csv_header(source: Source, corpus: Corpus, wanted: Wanted) -> list[str]:
    dialect = find_dialect(_Lines(source, corpus.encoding).sample(), corpus, wanted, source.uri)
    return dialect.header if dialect else []


def read_csv(source: Source, corpus: Corpus, wanted: Wanted) -> Iterator[Records]:
    lines = _Lines(source, corpus.encoding)
    dialect = find_dialect(lines.sample(), corpus, wanted, source.uri)
    if dialect is None:
        yield Records({}, [], [])
        return
    positions = find_columns(wanted.names, dialect.header, source.uri)
    in_folders = find_columns(wanted.required, list(partitions(source.uri)), source.uri)
    if not positions and (absent := [name for name in wanted.required if name not in in_folders]):
        # Read on, and the first row of a file with no header would be lost without a trace.
        raise CorpusError(f"{missing_column(absent[0], dialect.header, source.uri)} {HEADER_HINT}")
    batch = _Batch(dialect.header, positions)
    for number, cells in enumerate(islice(_rows(lines, dialect, source.uri), wanted.most), 1):
        if batch.size >= CHUNK_BYTES or len(batch.rows) + len(batch.rejects) == CHUNK_ROWS:
            yield batch.records()
            batch = _Batch(dialect.header, positions)
        if not isinstance(cells, str) and _is_totals(cells, positions):
            cells = "This is a spreadsheet's row of totals, not a document."
        if isinstance(cells, str):
            excerpt = repair("".join(line[:EXCERPT_CHARS] for line in lines.row[:20])[:EXCERPT_CHARS]).rstrip("\r\n")
            batch.rejects.append(Reject(source.uri, lines.before + 1, cells, excerpt))
        else:
            batch.rows.append(cells)
            batch.numbers.append(number)
            batch.lines.append(lines.before + 1)
            batch.size += lines.size + 8 * len(cells)
    yield batch.records()


class _Batch:
    def __init__(self, header: list[str], positions: dict[str, int]) -> None:
        self._header, self._positions = header, positions
        self.rows: list[list[str]] = []
        self.numbers: list[int] = []
        self.lines: list[int] = []
        self.rejects: list[Reject] = []
        self.size = 0

    def records(self) -> Records:
        records = Records({}, self._header, self.numbers, self.lines, self.rejects)
        for name, position in self._positions.items():
            values = [cells[position] for cells in self.rows]
            try:
                records.columns[name] = pa.array(values, pa.large_string())
            except UnicodeEncodeError:
                repaired = list(map(repair, values))
                records.columns[name] = pa.array(repaired, pa.large_string())
                records.repaired += sum(new != old for new, old in zip(repaired, values, strict=True))
        return records


def _rows(lines: _Lines, dialect: Dialect, uri: str) -> Iterator[list[str] | str]:
    """Each row's cells, or why it has none."""
    try:
        for _ in range(dialect.header_end):
            lines.start_row()
            next(lines)
    except _Overflow:
        raise CorpusError(f"{uri}, line {lines.before + 1}: {TOO_LONG}") from None
    header, width = dialect.header, len(dialect.header)
    named = max(n for n, name in enumerate(header, 1) if name.strip())
    marked = ["\ufeff" + header[0], *header[1:]]
    reader = dialect.reader(lines)
    while True:
        lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except _Overflow:
            lines.keep_first()
            yield TOO_LONG
            continue
        except csv.Error:
            lines.keep_first()
            yield _with_bare_quotes(lines.row[0], dialect)
            continue
        if dialect.guessed and len(lines.row) > 1 and all(_could_be_row(line, width) for line in lines.row):
            raise CorpusError(
                f"In {uri}, lines {lines.before + 1} to {lines.before + len(lines.row)} could be one row or several. "
                "Pass Corpus(quoted=True) if quotes enclose cells, or Corpus(quoted=False) if they are ordinary text."
            )
        if not (cells and cells[0][:1].isalnum()) and not "".join(cells).strip().strip("\x1a"):
            continue
        if width > 1 and cells in (header, marked):  # files joined with `cat`
            continue
        if width == 1 and len(cells) > 1 and len(lines.row) == 1:  # one column has no delimiter to quote
            yield [lines.row[0].rstrip("\r\n")]
        elif len(cells) == width or (len(cells) >= named and not "".join(cells[width:]).strip()):
            yield cells if len(cells) == width else (cells + [""] * width)[:width]
        else:
            hint = f" A cell that holds {dialect.delimiter!r} must be in quotes." if len(cells) > width else ""
            yield f"The header has {width} cells, and this row has {len(cells)}.{hint}"


def _is_totals(cells: list[str], positions: dict[str, int]) -> bool:
    """Only where a column that is read is blank, and no cell but the first has a word, so that no document is lost."""
    return (
        _TOTAL.fullmatch(cells[0]) is not None
        and not any(map(str.isalpha, "".join(cells[1:])))
        and any(not cells[position].strip() for position in positions.values())
    )


def _could_be_row(line: str, width: int) -> bool:
    return line.count("\t") == width - 1


def _with_bare_quotes(line: str, dialect: Dialect) -> list[str] | str:
    """A cell such as `"Hi" she said` is not valid CSV, but has only one reading."""
    cells = line.rstrip("\r\n").split(dialect.delimiter)
    plain = dialect.delimiter == "\t" or all(cell.count('"') % 2 == 0 for cell in cells)
    enclosed = any(len(cell) > 1 and cell.strip()[:1] == '"' == cell.strip()[-1:] for cell in cells)
    if len(cells) == len(dialect.header) and plain and not enclosed:
        return cells
    return "A quote is not closed, or text follows it. If quotes are ordinary text, pass Corpus(quoted=False)."
