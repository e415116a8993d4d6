"""Redis fails under gunicorn and uvicorn while requests keep coming."""

import contextlib
import itertools

import pytest

from tests.support.live_site.rig import (
    QUOTA,
    TIMEOUT,
    Rig,
    Traffic,
    acquaint,
    everywhere,
    get,
    noticed,
    receive,
    send,
    shared_again,
    statuses,
    used,
)
from tests.support.servers import RedisServer, eventually, free_port


@contextlib.contextmanager
def killed(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


@contextlib.contextmanager
def frozen(redis):
    redis.freeze()
    try:
        yield
    finally:
        redis.thaw()


@contextlib.contextmanager
def out_of_memory(redis):
    redis.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        redis.client.config_set("maxmemory", 0)


@contextlib.contextmanager
def read_only(redis):
    with RedisServer() as primary:
        primary.freeze()  # so that no data comes from it
        redis.client.replicaof("127.0.0.1", primary.port)
        try:
            yield
        finally:
            redis.client.replicaof("NO", "ONE")


@pytest.fixture(scope="module")
def _pair(rig):
    return rig.pair()


@pytest.fixture
def urls(rig, _pair):
    acquaint(_pair, rig.key("roomy"))
    return _pair


@pytest.mark.parametrize("fault", [killed, frozen, out_of_memory, read_only])
def test_requests_are_served_and_limited_and_then_charged_once(rig, urls, fault):
    steady, quiet, greedy, spent = map(rig.key, ("roomy", "roomy", "hundred", "five"))
    assert statuses(urls[0], spent, 6) == [200] * 5 + [429]
    assert get(urls[1], spent).status == 429

    with Traffic(urls, steady) as traffic:
        with fault(rig.redis):
            noticed(urls)
            assert all(answer.degraded for answer in traffic.more(40, seconds=TIMEOUT)[4:])
            for url in urls:
                assert statuses(url, greedy, 55) == [200] * 50 + [429] * 5
                assert statuses(url, spent, 3) == [429] * 3
                assert statuses(url, quiet, 7) == [200] * 7
        shared_again(urls, steady)
        eventually(lambda: used(urls[0], quiet) == 14)
        assert not any(answer.degraded for answer in traffic.more(40, seconds=0.5)[4:])

    assert used(urls[1], quiet) == 14
    assert traffic.waited <= (len(traffic.clients) if fault is frozen else 0)
    assert (
        max(answer.deciding for answer in traffic.answers) < 2 * TIMEOUT
    )  # nothing is tried twice
    if fault is not killed:  # which loses what it had counted
        served = len(traffic.answers)
        # Each process hands in what it served alone, and has four seconds to.
        eventually(lambda: used(urls[0], steady) >= served - traffic.waited, within=4)
        assert used(urls[0], steady) <= served


def test_a_restart_between_two_requests_goes_unnoticed_or_nearly(rig, urls):
    key = rig.key("roomy")
    with Traffic(urls, key) as traffic:
        with killed(rig.redis):
            pass
        shared_again(urls, key)
        assert not any(answer.degraded for answer in traffic.more()[4:])
    assert traffic.waited == 0


def test_a_quota_is_restored_exactly_for_a_client_that_never_pauses(rig, urls):
    key, turns, served = rig.key("roomy"), itertools.cycle(urls), itertools.count(1)

    def call():
        """Returns how many of the calls so far the quota is short of."""
        return next(served) - (QUOTA - get(next(turns), key).remaining)

    assert [call() for _ in range(200)] == [0] * 200
    rig.redis.client.flushall()
    eventually(lambda: call() == 0, within=30, every=0)
    assert [call() for _ in range(200)] == [0] * 200


def test_a_script_that_timed_out_is_not_sent_again(rig, urls):
    keys = [rig.key("roomy") for _ in urls]
    for url, key in zip(urls, keys, strict=True):
        assert used(url, key) == 0
    with frozen(rig.redis):
        calls = [send(url, "/plain/", key) for url, key in zip(urls, keys, strict=True)]
        answers = [receive(call) for call in calls]
        later = rig.key("roomy")
        everywhere(urls, later, 200, 0)
    assert [(answer.status, answer.degraded) for answer in answers] == [(200, True)] * 2
    shared_again(urls, keys[0])
    eventually(lambda: used(urls[0], later) == 2)  # a second charge would come before these debts
    assert [used(urls[0], key) for key in keys] == [1, 1]  # Redis ran it on waking


def test_a_slot_freed_during_an_outage_is_free_when_redis_returns(rig, urls):
    key = rig.key("single")
    call = send(urls[0], "/slow/?gate=outage", key)
    eventually((rig.folder / "outage.entered").exists)
    with out_of_memory(rig.redis):
        noticed(urls)
        (rig.folder / "outage").touch()
        assert receive(call).status == 200
    shared_again(urls, rig.key("roomy"))
    eventually(lambda: get(urls[1], key).status == 200, within=5)  # it would lapse after 15 s


@pytest.mark.parametrize("fault", [killed, frozen])
def test_a_key_is_revoked_while_redis_is_down(rig, urls, fault):
    key = rig.key("roomy")
    assert [get(url, key).status for url in urls] == [200, 200]
    with fault(rig.redis):
        rig.shell(f"APIKey.objects.get(name={key.name!r}).revoke()")
        everywhere(urls, key, 401)


def test_a_site_starts_while_redis_is_down(with_redis, tmp_path):
    redis = RedisServer(port=free_port())
    with Rig(tmp_path, redis.url) as site:
        urls = [site.gunicorn(), site.uvicorn()]
        small, key = site.key("five"), site.key("roomy")
        for url in urls:  # neither knows of the other, so each has the whole limit
            assert statuses(url, small, 6) == [200] * 5 + [429]
            assert statuses(url, key, 3) == [200] * 3
        with redis:
            shared_again(urls, key)
            eventually(lambda: used(urls[0], key) == 6)
