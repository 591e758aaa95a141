"""The log, which alone says what is true. It needs no lock and no clock: each entry is created with put-if-absent."""

from __future__ import annotations

import gzip
import re
import zlib
from typing import Any

import msgspec

from airflow_llm_batch.domain.errors import StoreError
from airflow_llm_batch.store.entries import Entry
from airflow_llm_batch.store.files import Files, damaged, read_json
from airflow_llm_batch.store.ledger import Ledger

CHECKPOINT_EVERY = 100
_ENTRY: Any = Entry
_NUMBERED = re.compile(r"(\d{8,})\.json(\.gz)?")


class Log:
    """`ledger` moves only in `refresh` and `commit`, so whatever is decided between them rests on one snapshot."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._ledger: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        return self._ledger or self.refresh()

    def refresh(self) -> Ledger:
        """Read on to the newest entry."""
        ledger, listed = self._ledger, 0
        if ledger is None:
            ledger = self._newest_checkpoint()
            listed = max(_positions(self._files.sizes("log", after=f"{ledger.head:08}")), default=0)
        while entry := read_json(self._files, _path(ledger.head + 1), _ENTRY):
            ledger.apply(entry)
        if ledger.head < listed:
            raise damaged(self._files, _path(ledger.head + 1), "later entries exist")
        self._ledger = ledger
        return ledger

    def commit(self, entry: Entry) -> bool:
        """Append the entry, unless another came first. Then `ledger` has moved on, and the caller must decide again."""
        ledger = self.ledger
        path = _path(ledger.head + 1)
        if not self._files.create(path, msgspec.json.encode(entry)):
            found = read_json(self._files, path, _ENTRY)
            if found is None or found.nonce != entry.nonce:
                self.refresh()
                return False
        ledger.apply(entry)
        if ledger.head % CHECKPOINT_EVERY == 0:
            # A pure function of the entries so far, so it needs no entry of its own.
            state = gzip.compress(msgspec.json.encode(ledger), compresslevel=1)
            self._files.create(_checkpoint_path(ledger.head), state)
        return True

    def _newest_checkpoint(self) -> Ledger:
        position = max(_positions(self._files.sizes("checkpoints")), default=0)
        if not position:
            return Ledger()
        path = _checkpoint_path(position)
        try:
            return msgspec.json.decode(gzip.decompress(self._files.read(path)), type=Ledger)
        except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
            raise StoreError(
                f"The checkpoint {self._files.uri}/{path} is damaged ({error}). It only repeats the log: delete it."
            ) from error


def _path(position: int) -> str:
    return f"log/{position:08}.json"


def _checkpoint_path(position: int) -> str:
    return f"checkpoints/{position:08}.json.gz"


def _positions(names: dict[str, int]) -> list[int]:
    return [int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))]
