"""JSON Lines, and JSON files that hold one array or a series of indented objects."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import msgspec

from airflow_llm_batch.corpus.files import Source
from airflow_llm_batch.corpus.inference import MAX_DEPTH, cleaned, parse_number
from airflow_llm_batch.corpus.names import find_columns, fold
from airflow_llm_batch.corpus.records import CHUNK_BYTES, CHUNK_ROWS, EXCERPT_CHARS, Records, Reject, Wanted
from airflow_llm_batch.corpus.spec import Corpus
from airflow_llm_batch.corpus.text import BLOCK_BYTES, MAX_LINE_BYTES, TOO_LONG, LongLine, line_blocks, utf8_blocks
from airflow_llm_batch.corpus.uniform import UniformLines
from airflow_llm_batch.domain.errors import CorpusError

_TOO_DEEP = f"The row is nested deeper than the limit of {MAX_DEPTH} levels."
_BETWEEN = re.compile(r"[\s,\x1a\ufeff]*")
_strict = msgspec.json.Decoder(dict[str, Any], float_hook=parse_number).decode
_lenient = json.JSONDecoder(parse_float=parse_number, strict=False)

Entry = tuple[int, bytes, dict[str, Any] | str, bool]
"""A row's line, its raw text, its members or why it has none, and whether its text may need repair."""


def read_jsonl(source: Source, corpus: Corpus, wanted: Wanted) -> Iterator[Records]:
    blocks = utf8_blocks(source, corpus.encoding)
    head = next(blocks, b"")
    read = _read_document if _is_document(head) else _read_lines
    yield from read(chain([head], blocks), wanted, source.uri)


def _is_document(head: bytes) -> bool:
    """Whether rows are laid out freely, and not one on each line."""
    first, _, rest = head.strip().partition(b"\n")
    if first.startswith(b"["):
        # A line such as `[1, 2]` or `[INFO] started`, above objects, is only a bad line.
        return bool(re.match(rb"\[\s*(\{|$)", first)) or not rest
    if len(first) > BLOCK_BYTES // 2 and b'}{"' in first:  # Kinesis Firehose writes no line ends at all
        return not rest
    return first.startswith(b"{") and not first.rstrip().endswith(b"}") and bool(re.match(rb'\s*"', rest))


def _read_lines(blocks: Iterable[bytes], wanted: Wanted, uri: str) -> Iterator[Records]:
    uniform = UniformLines(wanted.names)
    first, before = 1, 0
    for lines, last in _line_groups(blocks, uri):
        if first == 1:
            with suppress(IndexError, ValueError, RecursionError, msgspec.DecodeError):
                uniform.learn(_strict(lines[0]))
        count = len(lines)
        columns = uniform.read(lines) if before + count <= wanted.most else None
        if columns is None:
            entries = list(islice(_line_entries(lines, first), wanted.most - before))
            records = _records(entries, before, wanted, uri)
            uniform.learn(records.known)
        else:
            records = Records(
                columns, uniform.members, range(before + 1, before + count + 1), range(first, first + count)
            )
        first, before = first + count, before + len(records.numbers) + len(records.rejects)
        yield replace(records, last=last and before < wanted.most)
        if before == wanted.most:
            return


def _line_groups(blocks: Iterable[bytes], uri: str) -> Iterator[tuple[list[bytes], bool]]:
    """A chunk's worth of lines at a time, and whether they are the last. There is always one group."""
    lines: list[bytes] = []
    size = 0
    for block in line_blocks(blocks, uri):
        if size >= CHUNK_BYTES:
            yield lines, False
            lines, size = [], 0
        if isinstance(block, LongLine):
            lines.append(block)
        else:
            lines += io.BytesIO(block) if b"\n" in block else block.splitlines()
        size += len(block)
        while len(lines) > CHUNK_ROWS:
            yield lines[:CHUNK_ROWS], False
            lines, size = lines[CHUNK_ROWS:], len(block)
    yield lines, True


def _line_entries(lines: list[bytes], first: int) -> Iterator[Entry]:
    for number, line in enumerate(lines, first):
        if isinstance(line, LongLine):
            yield number, line, TOO_LONG, False
        elif not line.isspace():
            try:
                yield number, line, _strict(line), False
            except (ValueError, RecursionError, msgspec.DecodeError):
                for row in _parse_leniently(line.rstrip(b"\r\n")):
                    yield number, line, row, True


def _parse_leniently(line: bytes) -> list[dict[str, Any] | str]:
    """Take what Python's own writer and `cat` produce: NaN, lone surrogates, a byte-order mark, two rows on a line."""
    text = line.decode(errors="surrogateescape")
    rows: list[dict[str, Any] | str] = []
    position = _skip(text, 0)
    while position < len(text):
        try:
            value, position = _lenient.raw_decode(text, position)
        except RecursionError:
            return [_TOO_DEEP]
        except ValueError as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            return [f"The line is not valid JSON ({cause})."]
        if not isinstance(value, dict):
            return [_row(value)]
        rows.append(value)
        position = _skip(text, position)
    return rows


def _read_document(blocks: Iterable[bytes], wanted: Wanted, uri: str) -> Iterator[Records]:
    batch: list[Entry] = []
    before = size = 0
    for entry in islice(_document_entries(blocks, uri), wanted.most):
        batch.append(entry)
        size += len(entry[1])
        if size >= CHUNK_BYTES or len(batch) == CHUNK_ROWS:
            yield _records(batch, before, wanted, uri)
            batch, before, size = [], before + len(batch), 0
    if batch or not before:
        yield replace(_records(batch, before, wanted, uri), last=before + len(batch) < wanted.most)


def _document_entries(blocks: Iterable[bytes], uri: str) -> Iterator[Entry]:
    """Stream the objects. With no line ends to go by, nothing after a syntax error can be trusted."""
    pieces = (block.decode(errors="surrogateescape") for block in blocks)
    text, position, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = _skip(text, position)
        line += text.count("\n", position, start)
        position = start
        if text[start : start + 1] == ("]" if in_array else "["):
            position, in_array = start + 1, not in_array
            continue
        if ended and start == len(text):
            if in_array:
                raise CorpusError(f"{uri} is cut short: its array is never closed. Write or copy it again.")
            return
        try:
            value, end = _lenient.raw_decode(text, start)
        except RecursionError:
            raise CorpusError(f"{uri}, line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            if ended or len(text) - start > MAX_LINE_BYTES:
                raise _broken_document(uri, line, text, start, error) from None
            end = len(text)
        if end == len(text) and not ended:
            # Doubling what is held keeps the time for a long row linear.
            more = list(islice(pieces, 1 + ((len(text) - start) >> 20)))
            text, position, ended = "".join([text[start:], *more]), 0, not more
            continue
        yield line, text[start:end].encode(errors="surrogateescape"), _row(value), True
        line += text.count("\n", start, end)
        position = end


def _broken_document(uri: str, line: int, text: str, start: int, error: ValueError) -> CorpusError:
    position, cause = getattr(error, "pos", start), getattr(error, "msg", str(error))
    if len(text) - start > MAX_LINE_BYTES and (cause.startswith("Unterminated") or position > len(text) - 100):
        return CorpusError(f"{uri}, line {line}: {TOO_LONG}")
    line += text.count("\n", start, position)
    return CorpusError(
        f"{uri} is not valid JSON at line {line} ({cause}). Fix it, or write one object on each line, "
        "so that a bad row costs that row alone."
    )


def _skip(text: str, position: int) -> int:
    found = _BETWEEN.match(text, position)
    return found.end() if found else position


def _row(value: Any) -> dict[str, Any] | str:
    return value if isinstance(value, dict) else 'The row is JSON, but not an object such as {"text": ...}.'


def _records(entries: list[Entry], before: int, wanted: Wanted, uri: str) -> Records:
    rows = [entry[2] if isinstance(entry[2], dict) else {} for entry in entries]
    errors = {n: entry[2] for n, entry in enumerate(entries) if isinstance(entry[2], str)}
    suspects = [n for n, entry in enumerate(entries) if entry[3]]
    known = list(dict.fromkeys(chain.from_iterable(rows)))
    columns, repaired = {}, 0
    for name in wanted.names:
        if (values := _column(name, rows, known, uri)) is None:
            continue
        nested = not {dict, list}.isdisjoint(map(type, values))
        for n in range(len(values)) if nested else suspects:
            try:
                values[n], changed = cleaned(values[n])
                repaired += changed
            except RecursionError:
                errors[n] = _TOO_DEEP
        columns[name] = values
    good = [n for n in range(len(entries)) if n not in errors]
    return Records(
        {name: [values[n] for n in good] if errors else values for name, values in columns.items()},
        [cleaned(name)[0] for name in known],
        [before + n + 1 for n in good],
        [entries[n][0] for n in good],
        [Reject(uri, entries[n][0], errors[n], _excerpt(entries[n][1])) for n in sorted(errors)],
        repaired,
    )


def _column(name: str, rows: list[dict[str, Any]], known: list[str], uri: str) -> list[Any] | None:
    spellings = [member for member in known if fold(member) == fold(name)]
    if len(spellings) < 2:
        return [row.get(spellings[0]) for row in rows] if spellings else None
    values = []
    for row in rows:
        members = [member for member in spellings if member in row]
        found = find_columns([name], members, uri)
        values.append(row[members[found[name]]] if found else None)
    return values


def _excerpt(raw: bytes) -> str:
    return raw[: 4 * EXCERPT_CHARS].decode(errors="replace").rstrip("\r\n")[:EXCERPT_CHARS]
