import pytest

from tests.support.batches import batch_of, corpus_of
from tests.support.memory_service import InMemory, Service

_BACKEND_SETTINGS = ("model", "price", "min_records", "on_demand", "instances", "account", "region", "revision")


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def make(tmp_path, service):
    """Batches that share one store and one job service: `make(rows, **settings)`."""

    def build(rows, *, text="row {}".format, **settings):
        own = {name: settings.pop(name) for name in _BACKEND_SETTINGS if name in settings}
        backend = InMemory(**{"model": "m", **own}, service=service)
        return batch_of(corpus_of(tmp_path, rows, text), backend, tmp_path / "store", **settings)

    return build
