"""From a file's bytes, however compressed and encoded, to blocks of UTF-8 lines."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_llm_batch.corpus.files import Source
from airflow_llm_batch.domain.errors import CorpusError

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 32 * 2**20
MAX_SKIPPED_BYTES = 256 * 2**20
TOO_LONG = f"The row is longer than the limit of {MAX_LINE_BYTES >> 20} MiB."

_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1": "a Parquet file. Name it .parquet and leave it uncompressed, or pass Corpus(format='parquet')",
    b"%PDF-": "a PDF. Extract its text into Parquet, JSONL or CSV",
    b"Obj\x01": "an Avro file. Convert it to Parquet",
    b"ARROW1": "an Arrow file. Convert it to Parquet",
    b"SQLite format 3": "a SQLite database. Export the table to Parquet, JSONL or CSV",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d\xff]|[a-z][\x83\x87-\x89\x8e\x9f][a-z]"
)

# Bytes that cannot be decoded travel as lone surrogates, so that they are counted only in values that are used.
codecs.register_error("llm_batch_mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class LongLine(bytes):
    """The start of a line that is past the limit."""


def repair(text: str) -> str:
    """U+FFFD in place of lone surrogates and undecodable bytes. Text that has none is returned as the same object."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def utf8_blocks(source: Source, encoding: str | None) -> Iterator[bytes]:
    """The file in UTF-8, with no byte-order mark. Damaged bytes stay invalid; no block ends inside a character."""
    blocks = _decompressed(source)
    head = next(blocks, b"")
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise CorpusError(f"{source.uri} is {what}.")
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding = _MARKS.get(mark) or encoding or _unmarked_utf16(head)
    blocks = chain([head[len(mark) :]], blocks)
    if encoding is None:
        if len(_CONTROL.findall(head[:4096])) > len(head[:4096]) / 20 + 8:
            raise CorpusError(f"{source.uri} is not Parquet, JSONL or CSV: it holds binary data.")
        return _utf8_or_western(_whole_characters(blocks), source.uri)
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        return _whole_characters(blocks)
    return _transcoded(blocks, encoding, source.uri)


def line_blocks(blocks: Iterable[bytes], uri: str) -> Iterator[bytes]:
    """The same bytes, cut at line ends. A line past the limit comes alone, as a `LongLine`."""
    pending: list[bytes] = []
    size, end = 0, b""
    for block in blocks:
        # Only a file with no LF at all, as old Macs wrote them, has lines that end at CR.
        end = end or (b"\n" if b"\n" in block else b"\r" if b"\r" in block[:-1] else b"")
        first = block.find(end or b"\n") + 1
        if size + (first or len(block)) > MAX_SKIPPED_BYTES:
            raise CorpusError(
                f"{uri} has a line of over {MAX_SKIPPED_BYTES >> 20} MiB, where the limit for a row is "
                f"{MAX_LINE_BYTES >> 20} MiB. Check that it holds one row on each line."
            )
        if not first:
            size += len(block)
            pending = [*pending, block] if size <= MAX_LINE_BYTES else pending[:1]
            continue
        if size + first > MAX_LINE_BYTES:
            yield _start_of(pending)
            pending, block = [], block[first:]
        last = block.rfind(end) + 1
        yield b"".join([*pending, memoryview(block)[:last]])
        pending, size = [block[last:]] if block[last:] else [], len(block) - last
    if size:
        yield _start_of(pending) if size > MAX_LINE_BYTES else b"".join(pending)


def _start_of(pending: list[bytes]) -> LongLine:
    # The mark keeps a start that happens to be a whole row from passing for the line.
    return LongLine(pending[0][:2000] + b" [...]")


def _decompressed(source: Source) -> Iterator[bytes]:
    stream: Any = io.BufferedReader(source, 4 * BLOCK_BYTES)
    magic = stream.peek(10)[:10]
    try:
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
            stream = pa.CompressedInputStream(stream, "zstd")
        elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", magic):
            stream = bz2.BZ2File(stream)
        elif magic.startswith(b"\xfd7zXZ"):
            stream = lzma.LZMAFile(stream)  # noqa: SIM115 - the caller closes the source
        while block := stream.read(BLOCK_BYTES):
            yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise CorpusError(f"{source.uri} is cut short or damaged ({error}). Write or copy it again.") from error


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > len(head[:64]) / 4 and min(even, odd) < 3:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _whole_characters(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        block = rest + block
        tail = re.search(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z", block[-3:])
        rest = tail[0] if tail else b""
        yield block[: len(block) - len(rest)]
    if rest:
        yield rest


def _transcoded(blocks: Iterable[bytes], encoding: str, uri: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("llm_batch_mark")
    try:
        for block in blocks:
            yield decoder.decode(block).encode(errors="surrogateescape")
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape")
    except UnicodeError as error:
        raise CorpusError(f"{uri} is not in {encoding} ({error}). Check Corpus(encoding=).") from error


def _utf8_or_western(blocks: Iterator[bytes], uri: str) -> Iterator[bytes]:
    """The first block that is not ASCII decides."""
    for block in blocks:
        if block.isascii():
            yield block
        elif _is_western(block, uri):
            log.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, pass Corpus(encoding=).", uri)
            yield from _transcoded(chain([block], blocks), "cp1252", uri)
        else:
            yield block
            yield from blocks


def _is_western(block: bytes, uri: str) -> bool:
    """Tell Windows-1252 from UTF-8 with a few damaged bytes, and refuse what is neither."""
    text = block.decode(errors="ignore")
    bad = len(block) - len(text.encode())
    if 2 * (len(text) - len(text.encode("ascii", "ignore"))) >= bad:
        return False
    lines = [line for line in block.splitlines() if not line.isascii() and not _CONTROL.search(line)]
    odd = [line for line in lines if _NOT_WESTERN.search(line)]
    if len(odd) * 10 < len(lines):
        return True
    if len(odd) > 1 or (odd and block.count(b"\n") < 3):
        raise CorpusError(
            f"{uri} is neither UTF-8 nor Windows-1252: {odd[0][:80]!r}. Save it as UTF-8, or name its encoding, as in "
            "Corpus(encoding='cp1251'), 'shift_jis', 'gbk' or 'mac_roman'."
        )
    return False
