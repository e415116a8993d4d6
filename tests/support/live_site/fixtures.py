import socket

import pytest

from tests.support.live_site.rig import Rig
from tests.support.postgres import NO_POSTGRES, POSTGRES, PostgresServer
from tests.support.servers import NO_REDIS, REDIS_SERVER, RedisServer


@pytest.fixture(scope="module")
def with_redis():
    if not REDIS_SERVER:
        pytest.skip(NO_REDIS)


@pytest.fixture(scope="module")
def rig(with_redis, tmp_path_factory):
    """A site for the whole module, with `rig.redis` for a Redis of its own."""
    with RedisServer() as redis, Rig(tmp_path_factory.mktemp("site"), redis.url) as site:
        site.redis = redis
        yield site


@pytest.fixture
def postgres():
    if not POSTGRES:
        pytest.skip(NO_POSTGRES)
    with PostgresServer() as server:
        yield server


@pytest.fixture
def no_redis():
    """The URL of a port that is ours and that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"redis://127.0.0.1:{reserved.getsockname()[1]}/0"
