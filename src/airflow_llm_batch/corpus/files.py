"""Which files make up a corpus, and reading their bytes."""

from __future__ import annotations

import errno
import io
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from airflow_llm_batch.corpus.spec import FORMATS, Corpus, without_secrets
from airflow_llm_batch.domain.connections import Connections
from airflow_llm_batch.domain.errors import CorpusError, LLMBatchError, TransientError, suggest

log = logging.getLogger(__name__)

_ENDINGS = {**FORMATS, "pq": "parquet", "parq": "parquet", "jsonlines": "jsonl", "ldjson": "jsonl", "tab": "csv"}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_MARKER = re.compile(r"[._][^=]*|~\$.*|.*(\$folder\$|\.crc)|thumbs\.db|desktop\.ini|", re.IGNORECASE)
_TABLE_FORMAT = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")
_PERMANENT = {errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.EISDIR, errno.ENOTDIR}
_SETUP_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")


def ending(uri: str) -> str:
    """The file's ending in lower case, under that of any compression."""
    found = re.search(r"\.([a-z][a-z0-9]{0,9})$", _COMPRESSED.sub("", uri.strip().lower()))
    return found[1] if found else ""


def named_format(uri: str) -> str | None:
    return _ENDINGS.get(ending(uri))


def partitions(uri: str) -> dict[str, str | None]:
    """The values in folder names such as `shop=007/`."""
    pairs = (folder.split("=", 1) for folder in uri.split("/")[:-1] if "=" in folder[1:])
    return {unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


class Files:
    """A corpus's place on its file system. Failures come out as `CorpusError` or `TransientError`."""

    def __init__(self, corpus: Corpus, connections: Connections) -> None:
        self._address = os.fspath(corpus.uri)
        self._format = FORMATS[corpus.format.lower()] if corpus.format else None
        self._shown = without_secrets(self._address)
        self._fs = connections.filesystem(self._address, corpus.conn_id)
        self._root: str = self._fs._strip_protocol(self._address)
        if getattr(self._fs, "local_file", False):
            self._root = os.path.normpath(self._root)  # `llm_row` holds the path, so it has one spelling

    def list(self) -> dict[str, int]:
        """The URI and size of each data file, in a stable order."""
        with _reaching(self._shown):
            if self._fs.isfile(self._root) and not self._address.endswith("/"):
                return {self._uri(self._root): self._fs.size(self._root) or 0}
            base, found = self._root, self._find(self._root)
            if not found and re.search(r"[*?\[]", self._root):
                base, found = re.sub(r"[^/]*[*?\[].*", "", self._root), self._glob()
            relative = {path: path.removeprefix(base).lstrip("/") for path in found}
            if any(_TABLE_FORMAT.search(name) for name in relative.values()):
                raise CorpusError(
                    f"{self._shown} is a Delta Lake, Iceberg or Hudi table, whose files include deleted and old rows. "
                    "Export the table to Parquet and read that."
                )
            paths = [path for path in sorted(found) if not any(map(_MARKER.fullmatch, relative[path].split("/")))]
            if not paths and not any(path.endswith("/_SUCCESS") for path in found):
                raise CorpusError(f"No file matches {self._uri(self._root)}.{self._nearest()} Check the corpus's URI.")
        return {self._uri(path): found[path].get("size") or 0 for path in self._data_files(paths)}

    @contextmanager
    def open(self, uri: str) -> Iterator[Source]:
        # The address may be signed, and a URI that was saved has lost its signature.
        path = self._root if uri == self._uri(self._root) else self._fs._strip_protocol(uri)
        with _reaching(uri):
            file = self._fs.open(path, "rb", cache_type="none")
        with file:
            yield Source(file, uri)

    def _uri(self, path: str) -> str:
        uri: str = self._fs.unstrip_protocol(path)
        return uri if self._shown == self._address else without_secrets(uri)

    def _find(self, folder: str) -> dict[str, Any]:
        found = {}
        for path, details in self._fs.find(folder, detail=True).items():
            if not self._links_to_folder(path, details):
                found[path] = details
            elif not Path(path).parent.resolve().is_relative_to(Path(path).resolve()):  # else it would never end
                found.update(self._find(path))
        return found

    def _links_to_folder(self, path: str, details: dict[str, Any]) -> bool:
        return bool(details.get("islink")) and os.path.isdir(path)

    def _glob(self) -> dict[str, Any]:
        found = {}
        for path, details in self._fs.glob(self._root, detail=True).items():
            if details["type"] != "directory" and not self._links_to_folder(path, details):
                found[path] = details
            elif "**" not in self._root:
                found.update(self._find(path))
        return found

    def _data_files(self, paths: Any) -> Any:
        """Beside data files, a README is not data. Engines such as Athena write data with no ending at all."""
        formats = {self._format} if self._format else set(FORMATS.values())
        if not any(named_format(path) in formats for path in paths):
            return paths
        chosen = {path: named_format(path) in formats or not (ending(path) or _is_note(path)) for path in paths}
        if others := [path.rpartition("/")[2] for path in paths if not chosen[path]]:
            log.warning(
                "%d files in %s are left out for their endings: %s", len(others), self._shown, ", ".join(others[:5])
            )
        return [path for path in paths if chosen[path]]

    def _nearest(self) -> str:
        folder, _, name = self._root.rpartition("/")
        try:
            return suggest(name, [path.rpartition("/")[2] for path in self._fs.ls(folder, detail=False)[:1000]])
        except (OSError, ValueError):
            return ""


class Source(io.RawIOBase):
    """An open file whose own failures cannot be mistaken for a decoder's complaint about its contents."""

    def __init__(self, file: Any, uri: str) -> None:
        self._file = file
        self.uri = uri

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        with _reaching(self.uri):
            return bytes(self._file.read(size))

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        with _reaching(self.uri):
            return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())


def _is_note(path: str) -> bool:
    return bool(re.search(r"(/readme|/licen[cs]e|/notice|manifest)$", path, re.IGNORECASE))


@contextmanager
def _reaching(uri: str) -> Iterator[None]:
    try:
        yield
    except LLMBatchError:
        raise
    except Exception as error:  # each file system has errors of its own
        # The cause is dropped, since it may quote a signed URL.
        raise _translated(error, uri) from None


def _translated(error: Exception, uri: str) -> LLMBatchError:
    cause = without_secrets(f"{type(error).__name__}: {error}")
    if isinstance(error, FileNotFoundError):
        return CorpusError(f"{uri} does not exist. Check the corpus's URI.")
    if isinstance(error, PermissionError) or type(error).__name__ in _SETUP_ERRORS:
        return CorpusError(f"{uri} may not be read ({cause}). Check its permissions, and Corpus(conn_id=).")
    if isinstance(error, ValueError | TypeError) or getattr(error, "errno", None) in _PERMANENT:
        return CorpusError(f"{uri} cannot be read ({cause}). Check the corpus's URI.")
    return TransientError(f"Reading {uri} failed ({cause}). Try again.")
