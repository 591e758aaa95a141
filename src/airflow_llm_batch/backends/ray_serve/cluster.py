"""Reaching a cluster, and an application on it that is there only for a while."""

from __future__ import annotations

import logging
import secrets
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import ray
from ray import cloudpickle, serve
from ray.serve.exceptions import RayServeException

from airflow_llm_batch.backends.ray_serve.replica import LEASES, Replica
from airflow_llm_batch.domain.errors import ConfigError, TransientError, suggest
from airflow_llm_batch.domain.requests import Recipe

if TYPE_CHECKING:
    from airflow_llm_batch.backends.ray_serve.backend import RayServe

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_NOTICE_SECONDS = 30
_POLL_SECONDS = 0.2
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def connected(address: str | None, *, may_start: bool) -> Iterator[bool]:
    """Connect to Ray, and say whether the cluster was started for this block. An earlier connection stays open."""
    if ray.is_initialized():
        _require_same_cluster(address)
        yield False
        return
    address = address or ("local" if may_start else "auto")
    try:
        _connect(address)
        yield address == "local"
    finally:
        ray.shutdown()


def find_application(name: str) -> Any:
    try:
        return serve.get_app_handle(name)
    except RayServeException:
        known = sorted(serve.status().applications)
        listed = f"It has {', '.join(map(repr, known))}.{suggest(name, known)}" if known else "It has none."
        raise ConfigError(f"The Ray cluster has no Serve application named {name!r}. {listed}") from None


@contextmanager
def deployed(backend: RayServe, recipe: Recipe, *, own_cluster: bool) -> Iterator[Any]:
    """The handle of a new application, under a name that nothing else has and with no HTTP route."""
    name = f"llm-batch-{secrets.token_hex(6)}"
    with ExitStack() as cleanup:
        if own_cluster:
            _require_room(backend)
            serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        else:
            lease = ray.remote(_Lease).options(name=name, namespace=LEASES, num_cpus=0, max_restarts=-1).remote()
            cleanup.callback(ray.kill, lease)
            cleanup.callback(_remove, name)
        log.info("Deploying %s on Ray Serve as %s, with %d replicas.", backend.model, name, backend.replicas)
        handle = _submit(backend, recipe, name, lease=None if own_cluster else name)
        _wait_for_replicas(backend, name)
        yield handle


class _Lease:
    """An actor that does nothing. Ray ends it when the process that made it dies."""


def _connect(address: str) -> None:
    if address == "local":
        # Looking for a TPU can query the cloud's metadata service.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)
        return
    try:
        if address != "auto":
            # Ray itself would try a closed port for many minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 10001), _CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    except OSError as error:
        raise TransientError(
            f"No Ray cluster answers at {address!r}: {str(error).rstrip('.')}. Start one, or check address=."
        ) from error
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"The Ray cluster at {address!r} cannot be used: {error}") from error


def _require_same_cluster(address: str | None) -> None:
    if address in (None, "auto") or (address.startswith("ray://") and ray.util.client.ray.is_connected()):
        return
    current = ray.get_runtime_context().gcs_address
    if _endpoint(address) != _endpoint(current):
        raise ConfigError(
            f"This process is already connected to Ray at {current}, so it cannot use {address}. Leave out address= "
            "to use that cluster, or call ray.shutdown() first."
        )


def _endpoint(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    try:
        host = socket.gethostbyname(host)
    except OSError:
        return host, port
    return ray.util.get_node_ip_address() if host == "127.0.0.1" else host, port


def _require_room(backend: RayServe) -> None:
    """A cluster of this machine alone will never grow, so waiting would not help."""
    for kind, each in (("CPU", backend.cpus_per_replica), ("GPU", backend.gpus_per_replica)):
        if (wanted := backend.replicas * each) > (present := ray.cluster_resources().get(kind, 0)):
            raise ConfigError(
                f"The replicas need {wanted:g} {kind}s in all, and this machine has {present:g}. Lower replicas= or "
                f"{kind.lower()}s_per_replica=, or give the address= of a larger cluster."
            )


def _submit(backend: RayServe, recipe: Recipe, name: str, lease: str | None) -> Any:
    actor: dict[str, Any] = {"num_cpus": backend.cpus_per_replica, "num_gpus": backend.gpus_per_replica}
    if backend.runtime_env:
        actor["runtime_env"] = dict(backend.runtime_env)
    try:
        deployment = serve.deployment(
            Replica,
            name="model",
            num_replicas=backend.replicas,
            ray_actor_options=actor,
            max_ongoing_requests=2 * backend.batch_size,  # One batch runs while the next forms.
            max_constructor_retry_count=2,
            graceful_shutdown_wait_loop_s=_POLL_SECONDS,
            health_check_period_s=5,
            logging_config={"enable_access_log": False},
        )
        with _sent_by_value(backend.handler, backend.load), _serve_logs_off():
            target = serve.RunTarget(deployment.bind(backend, recipe, lease), name=name, route_prefix=None)
            return serve.run_many([target], wait_for_applications_running=False)[0]
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Ray cannot deploy {backend.model}: {error}. Check runtime_env=, and build what cannot be pickled inside "
            "load=."
        ) from error
    except (RuntimeError, TimeoutError, RayServeException) as error:
        raise TransientError(f"Ray Serve did not take the deployment of {backend.model}: {error}") from error


def _wait_for_replicas(backend: RayServe, name: str) -> None:
    started = noticed = time.monotonic()
    while (status := serve.status().applications.get(name)) and status.status != "RUNNING":
        details = " ".join(filter(None, (each.message for each in status.deployments.values()))) or status.message
        if status.status == "DEPLOY_FAILED":
            raise ConfigError(f"The replicas of {backend.model} could not start. {details}")
        running = sum(each.replica_states.get("RUNNING", 0) for each in status.deployments.values())
        if time.monotonic() - started > backend.timeout_seconds:
            if running:
                log.warning("Going on with %d of %d replicas. %s", running, backend.replicas, details)
                return
            raise TransientError(
                f"No replica of {backend.model} started in {backend.timeout_seconds:g} s. Each needs "
                f"{backend.cpus_per_replica:g} CPUs and {backend.gpus_per_replica:g} GPUs free on one node; if they "
                f"are, raise timeout_seconds=. {details}"
            )
        if time.monotonic() - noticed > _NOTICE_SECONDS:
            noticed = time.monotonic()
            log.info("%d of %d replicas are running. %s", running, backend.replicas, details)
        time.sleep(_POLL_SECONDS)
    if status is None:
        raise TransientError(f"The application {name} was removed from the cluster while it started. Run again.")


def _remove(name: str) -> None:
    try:
        with _serve_logs_off():
            serve.delete(name)
    except Exception as error:  # It must not hide the run's own result or error.
        log.warning("The Serve application %s could not be removed, and will remove itself: %s", name, error)


@contextmanager
def _sent_by_value(*functions: Any) -> Iterator[None]:
    """A DAG file or a script's neighbour cannot be imported on the cluster, so its functions travel as code."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    names = {getattr(getattr(function, "func", function), "__module__", "") for function in functions if function}
    modules = [sys.modules[name] for name in names - cloudpickle.list_registry_pickle_by_value() if name in sys.modules]
    with ExitStack() as undo:
        for module in modules:
            if (file := getattr(module, "__file__", None)) and not file.startswith(installed):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@contextmanager
def _serve_logs_off() -> Iterator[None]:
    logger = logging.getLogger("ray.serve")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
