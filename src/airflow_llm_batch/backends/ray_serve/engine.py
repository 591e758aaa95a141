"""Calls to a Serve application, one request a row, so that its replicas form their own batches."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException

from airflow_llm_batch.backends.base import Engine
from airflow_llm_batch.backends.ray_serve.handlers import prompt_of, reply_of
from airflow_llm_batch.backends.runner import answer_all
from airflow_llm_batch.domain.errors import BusyError, ConfigError, LLMBatchError, TransientError
from airflow_llm_batch.domain.limits import Limits
from airflow_llm_batch.domain.replies import Reply
from airflow_llm_batch.domain.requests import Recipe, Request

if TYPE_CHECKING:
    from airflow_llm_batch.backends.ray_serve.backend import RayServe

log = logging.getLogger(__name__)

_COLLECT_SECONDS = 0.5  # Past the deadline, still time enough to collect a reply that has come.


class _HandleEngine(ABC):
    def __init__(self, backend: RayServe, handle: Any) -> None:
        self.batch_size, self.concurrency = backend.batch_size, 2 * backend.replicas
        self._backend, self._handle = backend, handle
        # A call that raises is made again in full, but the replies that it did get need not be computed twice.
        self._received: dict[bytes, Reply] = {}

    def answer(self, lines: Sequence[bytes]) -> list[Reply]:
        give_up = time.monotonic() + self._backend.timeout_seconds
        replies = {line: reply for line in lines if (reply := self._received.pop(line, None))}
        responses = {line: self._send(line) for line in dict.fromkeys(lines) if line not in replies}
        faults: list[TransientError] = []
        for line, response in responses.items():
            try:
                replies[line] = self._receive(response, give_up)
            except TransientError as fault:
                faults.append(fault)
        if faults:
            self._received.update(replies)
            raise min(faults, key=lambda fault: isinstance(fault, BusyError))
        return [replies[line] for line in lines]

    def _receive(self, response: Any, give_up: float) -> Reply:
        try:
            return self._reply(response.result(timeout_s=max(give_up - time.monotonic(), _COLLECT_SECONDS)))
        except BackPressureError as error:
            raise BusyError(f"The Serve application's queue is full: {error}") from error
        except RayTaskError as error:
            if not isinstance(error.cause, RayError | RayServeException):
                return self._raised(error.cause)
            raise TransientError(f"A replica behind the Serve application was lost: {error.cause}") from error
        except TimeoutError as error:
            response.cancel()
            seconds = self._backend.timeout_seconds
            raise TransientError(f"No replica replied in {seconds:g} s (timeout_seconds=).") from error
        except (RayError, RayServeException, ConnectionError) as error:
            reason = " ".join(str(error).split())[:300]
            raise TransientError(f"A replica or its node was lost: {type(error).__name__}: {reason}") from error

    @abstractmethod
    def _send(self, line: bytes) -> Any: ...

    @abstractmethod
    def _reply(self, output: Any) -> Reply: ...

    @abstractmethod
    def _raised(self, error: BaseException) -> Reply:
        """The reply to a request for which the deployment's own code raised."""


class ReplicaEngine(_HandleEngine):
    """Calls our own `Replica`."""

    def _send(self, line: bytes) -> Any:
        return self._handle.remote(line)

    def _reply(self, output: Reply) -> Reply:
        return output

    def _raised(self, error: BaseException) -> Reply:
        if isinstance(error, LLMBatchError):
            raise error
        return Reply("retry", error=f"{type(error).__name__}: {error}")


class ApplicationEngine(_HandleEngine):
    """Calls the user's application with the prompt as a string."""

    def __init__(self, backend: RayServe, handle: Any, recipe: Recipe) -> None:
        super().__init__(backend, handle)
        self._recipe = recipe

    def _send(self, line: bytes) -> Any:
        return self._handle.remote(prompt_of(line, self._recipe), **(self._backend.parameters or {}))

    def _reply(self, output: Any) -> Reply:
        return reply_of(output, self._recipe)

    def _raised(self, error: BaseException) -> Reply:
        # In an application that batches, the fault may be a neighbour's. The runner sends a retried row alone.
        return Reply("retry", error=f"{type(error).__name__}: {error}")


def ask(engine: Engine, prompts: Iterable[str]) -> list[str | None]:
    """Each prompt's text, in order; `None`, and a warning, for one that failed."""
    listed = None if isinstance(prompts, str) else list(prompts)
    if listed is None or not all(isinstance(prompt, str) for prompt in listed):
        raise ConfigError("Pass a list of strings, such as ask(['One prompt', 'Another']).")
    texts: list[str | None] = [None] * len(listed)
    by_size = sorted(enumerate(listed), key=lambda item: len(item[1]))
    lines = ((index, msgspec.json.encode(Request(prompt))) for index, prompt in by_size)
    for replies in answer_all(engine, lines, max_attempts=Limits().max_attempts):
        for index, reply in replies:
            texts[index] = reply.text
            if reply.error:
                log.warning("Prompt %d has no answer: %s", index, reply.error)
    return texts
