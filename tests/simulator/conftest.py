import pytest

from tests.simulator.calls import User
from tests.support.simulator import simulator  # noqa: F401


@pytest.fixture
def user(simulator):  # noqa: F811
    return User(simulator)
