import itertools
import time

import pytest

from seawall._config.store import parse_store_url
from tests.support.redis import RedisServer, redis_server  # noqa: F401

_prefixes = itertools.count()


def until(condition, seconds=30):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store_text(request, tmp_path):
    """The URL of an empty store of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/seawall.db"
    return f"{request.getfixturevalue('shared_redis').url}?prefix=test{next(_prefixes)}"


@pytest.fixture
def url(store_text, tmp_path):
    return parse_store_url(store_text, tmp_path)
