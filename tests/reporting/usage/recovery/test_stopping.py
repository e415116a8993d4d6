"""A process that stops gracefully loses nothing, even while SQL and Redis are both down."""

import signal
import socket

import psycopg
import pytest

from tests.support.live_site.rig import QUOTA, get, noticed, on_postgres, statuses
from tests.support.servers import eventually


@pytest.fixture
def site(own_redis, postgres, tmp_path):
    with on_postgres(tmp_path, own_redis.url, postgres.port) as started:
        yield started


def left_on_disk(site):
    return list(site.folder.glob("ratelimits-*/*"))


def served_by_history(postgres):
    with psycopg.connect(postgres.url) as database:
        query = "SELECT sum(allowed) FROM ratelimits_usage WHERE span = 86400 AND key_id > 0"
        return database.execute(query).fetchone()[0]


def serve_12_as_both_fail(site, key, redis, postgres, server):
    url = site.uvicorn() if server == "uvicorn" else site.gunicorn("-k", server)
    assert statuses(url, key, 5) == [200] * 5
    postgres.stop()
    redis.kill()
    assert statuses(url, key, 7) == [200] * 7
    noticed([url])
    return site.processes[-1]


def stop(process):
    process.terminate()
    process.wait(60)


@pytest.mark.parametrize("server", ["sync", "gevent", "uvicorn"])
def test_the_periodic_run_saves_what_it_held(site, own_redis, postgres, server):
    key = site.key("roomy")
    stop(serve_12_as_both_fail(site, key, own_redis, postgres, server))
    postgres.start()
    own_redis.start()
    assert [site.tallied(key), site.tallied(key)] == [12, 12]
    assert not left_on_disk(site)


def test_successors_that_start_in_the_outage_save_it_once(site, own_redis, postgres):
    key = site.key("roomy")
    stop(serve_12_as_both_fail(site, key, own_redis, postgres, "sync"))
    urls = [site.gunicorn(), site.gunicorn()]
    assert [get(url, key).status for url in urls] == [503, 503]
    postgres.start()
    own_redis.start()
    eventually(lambda: served_by_history(postgres) == 12, within=30, every=0.2)
    eventually(lambda: get(urls[0], key, "/left/").remaining == QUOTA - 12, within=30, every=0.2)
    assert not left_on_disk(site)


def test_a_database_that_hangs_until_the_process_is_killed_loses_nothing(site, own_redis, postgres):
    key = site.key("roomy")
    process = serve_12_as_both_fail(site, key, own_redis, postgres, "uvicorn")
    with socket.create_server(("127.0.0.1", postgres.port)):  # it never answers
        process.terminate()
        eventually(lambda: [f for f in left_on_disk(site) if not f.suffix], within=30)
        process.kill()
        assert process.wait(60) == -signal.SIGKILL
    postgres.start()
    own_redis.start()
    assert site.tallied(key) == 12
