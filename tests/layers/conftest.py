import pytest

from tests.layers.backend import Backend


@pytest.fixture
def backend():
    with Backend() as server:
        yield server


@pytest.fixture
def other():
    with Backend() as server:
        yield server
