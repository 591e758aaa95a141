"""What the back ends that call a model server share: its address, its key, and what its statuses mean."""

from __future__ import annotations

import ipaddress
import json
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import msgspec

from airflow_llm_batch.backends.base import DirectBackend
from airflow_llm_batch.domain.connections import Connection, Connections
from airflow_llm_batch.domain.errors import BusyError, ConfigError, TransientError, require_count
from airflow_llm_batch.domain.replies import Reply

if TYPE_CHECKING:
    import httpx

MAX_REPLY_BYTES = 64_000_000
_CONNECT_SECONDS = 10
_MESSAGE_LENGTH = 500
_CHECK_KEY = "Check the key, which is the password of the connection given as conn_id=."
_CHECK_ADDRESS = "Check the address and the model's name."
_FATAL = {
    401: _CHECK_KEY,
    402: "Check the account's credit.",
    403: _CHECK_KEY,
    404: _CHECK_ADDRESS,
    405: _CHECK_ADDRESS,
    407: "Check the proxy's credentials.",
    501: "Change the server's settings, or what the batch asks of it.",
}
# llama.cpp reports an input too long to embed as a fault of its own.
_TOO_LONG = re.compile(r"input.* too large to process|exceeds the available context size")


@dataclass(frozen=True, kw_only=True)
class ServerBackend(DirectBackend):
    url: str | None = None
    conn_id: str | None = None
    concurrency: int = 16
    timeout: float = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if (self.url is None) == (self.conn_id is None):
            raise ConfigError(f"{name} needs either url= or conn_id=. A connection holds both the address and the key.")
        if self.url is not None:
            _require_plain_url(self.url, f"{name}(url=)")
        require_count(f"{name}(concurrency=)", self.concurrency, most=1024)
        require_seconds(f"{name}(timeout=)", self.timeout)

    @contextmanager
    def _server(self, connections: Connections, headers: Mapping[str, str] | None = None) -> Iterator[Server]:
        url, key = self.url or "", ""
        if self.conn_id is not None:
            connection = connections.get(self.conn_id)
            url, key = _address(connection), (connection.password or "").strip()
            _require_plain_url(url, f"The host of the connection {self.conn_id!r}")
            if not (key.isascii() and key.isprintable()):
                raise ConfigError(f"The password of the connection {self.conn_id!r} holds characters that no key has.")
        server = Server(url, key=key, timeout=self.timeout, headers=headers or {})
        try:
            yield server
        finally:
            server.close()


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 86_400:
        raise ConfigError(f"{name} must be a number of seconds above 0 and up to 86,400, not {value!r}.")


class RequestError(Exception):
    """One request's own failure. Engines turn it into that row's reply."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class Server:
    """JSON calls to one server, from any thread. Redirects are never followed, so rows and key go nowhere else."""

    def __init__(self, url: str, *, key: str, timeout: float, headers: Mapping[str, str]) -> None:
        import httpx

        self.url = url.rstrip("/")
        self._timeout = timeout
        self._secrets = {key, json.dumps(key)[1:-1], key.replace("/", "\\/"), quote(key, safe="")} - {""}
        self._headers = {"Content-Type": "application/json", "User-Agent": "llm-batch", **headers}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._tls = httpx.create_ssl_context()
        self._proxy = _proxy_for(url)
        self._local = threading.local()
        self._transports: list[httpx.HTTPTransport] = []

    def close(self) -> None:
        for transport in self._transports:
            transport.close()

    def post(self, path: str, body: Any, decoder: msgspec.json.Decoder[Any]) -> Any:
        """The decoded reply. Raises `RequestError`, or one of the errors that `Engine.answer` may raise."""
        response = self.send("POST", path, body)
        self.require_success(path, response)
        try:
            return decoder.decode(response.content.decode(errors="replace"))
        except msgspec.DecodeError:
            if "html" in response.headers.get("content-type", ""):
                raise ConfigError(f"{self.url}{path} is a web page, not a model's API. {_CHECK_ADDRESS}") from None
            raise RequestError(Reply("retry", error=f"The reply holds no answer: {self.quote(response)}")) from None

    def send(self, method: str, path: str, body: Any = None, *, timeout: float | None = None) -> httpx.Response:
        """The whole response, whatever its status, or a `TransientError` if none arrives in time."""
        import httpx

        seconds = min(timeout or math.inf, self._timeout)
        give_up = time.monotonic() + seconds
        limits = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)).as_dict()
        content = None if body is None else msgspec.json.encode(body)
        request = httpx.Request(
            method, self.url + path, headers=self._headers, content=content, extensions={"timeout": limits}
        )
        try:
            response = self._transport().handle_request(request)
            return httpx.Response(response.status_code, headers=_useful(response), content=_read(response, give_up))
        except (httpx.ReadTimeout, httpx.WriteTimeout, TimeoutError):
            problem = f"gave no reply within {seconds:g} s. If its answers take that long, raise timeout="
        except httpx.RequestError as error:
            reason = self._redact(str(error)) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                raise ConfigError(
                    f"The certificate of {self.url} is not trusted ({reason}). Set SSL_CERT_FILE to its authority's."
                ) from None
            problem = f"cannot be reached ({reason}). Check that it is running, and its address"
        raise TransientError(f"The server at {self.url} {problem}.")

    def require_success(self, path: str, response: httpx.Response) -> None:
        if response.is_success:
            return
        status = response.status_code
        said = f"HTTP {status}: {self.quote(response)}"
        where = f"{self.url}{path} replied {said}"
        if 300 <= status < 400:
            location = self._redact(re.sub(r"//[^/]*@", "//", response.headers.get("location", "").partition("?")[0]))
            raise ConfigError(f"{self.url}{path} redirects to {location!r}. If that is the server, use its address.")
        if status in _FATAL:
            raise ConfigError(f"{where.rstrip('.')}. {_FATAL[status]}")
        if status in (429, 503, 529):
            raise BusyError(where, _retry_after(response.headers.get("retry-after", "")))
        if status in (408, 502, 504):
            raise TransientError(where)
        passing = (status >= 500 and not _TOO_LONG.search(said)) or status in (409, 424)
        raise RequestError(Reply("retry" if passing else "failed", error=said))

    def quote(self, response: httpx.Response) -> str:
        """The server's own message, on one short line and without the key."""
        said: Any = response.content.decode(errors="replace")
        with suppress(msgspec.DecodeError, RecursionError):
            said = msgspec.json.decode(said)
        for name in ("error", "message", "detail"):
            if isinstance(said, dict) and said.get(name):
                said = said[name]
        text = self._redact(said if isinstance(said, str) else msgspec.json.encode(said).decode())
        return " ".join(text[:_MESSAGE_LENGTH].split()) or "(no message)"

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _transport(self) -> httpx.HTTPTransport:
        # An httpx.Client would log a line for every row, and a pool shared by many threads spends its time on its lock.
        import httpx

        if not hasattr(self._local, "transport"):
            try:
                self._local.transport = httpx.HTTPTransport(verify=self._tls, proxy=self._proxy)
            except (ValueError, ImportError, httpx.InvalidURL):
                raise ConfigError("HTTP_PROXY or HTTPS_PROXY does not hold the http:// address of a proxy.") from None
            self._transports.append(self._local.transport)
        transport: httpx.HTTPTransport = self._local.transport
        return transport


def _useful(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    wanted = (b"content-type", b"location", b"retry-after")
    return [(name, value) for name, value in response.headers.raw if name.lower() in wanted]


def _read(response: httpx.Response, give_up: float) -> bytes:
    """The body. httpx times each read by itself, so alone it would wait for ever on a server that trickles."""
    body = bytearray()
    try:
        for chunk in response.iter_bytes():
            body += chunk
            if time.monotonic() > give_up:
                raise TimeoutError
            if len(body) > MAX_REPLY_BYTES:
                raise RequestError(Reply("failed", error=f"The reply is larger than {MAX_REPLY_BYTES:,} bytes."))
    finally:
        response.close()
    return bytes(body)


def _retry_after(header: str) -> float | None:
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
        except (TypeError, ValueError, OverflowError):
            return None
    return seconds if seconds > 0 else None


def _require_plain_url(url: object, what: str) -> None:
    """The messages never quote the URL, which may hold a key."""
    try:
        parts = urlsplit(url if isinstance(url, str) and url.isprintable() and " " not in url else "")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{what} must be an http or https address, such as 'http://localhost:8000'.")
    if "@" in parts.netloc or "?" in str(url) or "#" in str(url):
        raise ConfigError(f"{what} may hold no user, password or query. Keep the key as a connection's password.")


def _address(connection: Connection) -> str:
    """Airflow's HTTP connections keep the scheme in `schema` or in `host`. Written as a URI, `schema` is the path."""
    host, schema = (connection.host or "").strip(), (connection.schema or "").strip("/")
    scheme = "https" if "https" in (schema, connection.conn_type) else "http"
    prefix, _, rest = host.rpartition("://")
    authority, _, path = rest.partition("/")
    if connection.port and not re.search(r":\d+$", authority):
        authority += f":{connection.port}"
    return f"{prefix or scheme}://{authority}/{path or ('' if schema in ('http', 'https') else schema)}"


def _proxy_for(url: str) -> str | None:
    """The proxy that the environment names for this URL. A server on this machine is always called directly."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    try:
        address = ipaddress.ip_address(parts.hostname or "")
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = f".{parts.hostname}".endswith(".localhost")
    proxy = None if local or proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
