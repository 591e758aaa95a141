import pytest

from tests.support.postgres import postgres  # noqa: F401
from tests.warehouses.places import DuckDBPlace, PostgresPlace, RedshiftPlace


@pytest.fixture
def in_duckdb(tmp_path):
    return DuckDBPlace(tmp_path)


@pytest.fixture
def in_postgres(postgres):  # noqa: F811
    return PostgresPlace(postgres)


@pytest.fixture
def in_redshift(postgres, tmp_path, monkeypatch):  # noqa: F811
    return RedshiftPlace(postgres, tmp_path, monkeypatch)


@pytest.fixture(params=["duckdb", "postgres", "redshift"])
def place(request):
    return request.getfixturevalue(f"in_{request.param}")
