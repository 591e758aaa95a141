"""What runs in each replica."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import ray
from ray import serve

from airflow_llm_batch.backends.ray_serve.handlers import HandlerEngine
from airflow_llm_batch.domain.replies import Reply
from airflow_llm_batch.domain.requests import Recipe

if TYPE_CHECKING:
    from airflow_llm_batch.backends.ray_serve.backend import RayServe

LEASES = "llm-batch"
"""The Ray namespace of the actors that live as long as the process that deployed the application of their name."""


class Replica:
    def __init__(self, backend: RayServe, recipe: Recipe, lease: str | None) -> None:
        self._lease = lease
        self._answer = _load(backend, recipe)
        # The decorator's own arguments are fixed when this class is defined.
        self._batched.set_max_batch_size(backend.batch_size)
        self._batched.set_batch_wait_timeout_s(backend.batch_wait_seconds)

    async def __call__(self, line: bytes) -> Reply:
        reply: Reply = await self._batched(line)
        return reply

    @serve.batch  # type: ignore[untyped-decorator]
    async def _batched(self, lines: list[bytes]) -> list[Reply]:
        # In a thread, so that the next batch can form and health checks are answered meanwhile.
        return await asyncio.to_thread(self._answer, lines)

    async def check_health(self) -> None:
        """Serve calls this every few seconds. A killed worker cannot remove its application, so the replicas do."""
        if self._lease:
            await asyncio.to_thread(_leave_if_abandoned, self._lease)


def _load(backend: RayServe, recipe: Recipe) -> Callable[[Sequence[bytes]], list[Reply]]:
    if local := backend._local():
        return local._load(recipe).answer
    handler, parameters = backend.handler, backend.parameters or {}
    assert handler is not None
    model = backend.load() if backend.load else backend.model
    return HandlerEngine(lambda inputs: handler(model, inputs, **parameters), recipe).answer


def _leave_if_abandoned(application: str) -> None:
    try:
        ray.get_actor(application, namespace=LEASES)
    except ValueError:
        serve.delete(application, _blocking=False)
