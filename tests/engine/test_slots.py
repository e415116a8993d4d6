"""Concurrency slots and delays on real servers."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.live_site.rig import Rig, acquaint, answered, get, receive, send, statuses
from tests.support.servers import eventually

LIFETIME = 1.5
SOON = 6  # a slot that is not freed stays for 15 s, or for as long as it is renewed
SHORT_LIVED = f"""
from ratelimits.engine.counters import SLOT_LIFETIME, Counter
Counter.__init__.__defaults__ = tuple(
    {LIFETIME} if default is SLOT_LIFETIME else default for default in Counter.__init__.__defaults__
)
"""
STREAMS = [(server, "/stream/") for server in ("sync", "threads", "gevent", "uvicorn")]
STREAMS += [("uvicorn", "/async-stream/"), ("mixed", "/async-stream/")]
_gates = (f"gate-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def servers(rig):
    started = {
        "sync": rig.gunicorn(),
        "threads": rig.gunicorn("--threads", 4),
        "gevent": rig.gunicorn("-k", "gevent"),
        "uvicorn": rig.uvicorn(),
    }
    rig.env["SYNC_MIDDLEWARE"] = "1"  # Django then runs ours in a thread
    return started | {"mixed": rig.uvicorn()}


class Call:
    """A request that holds an account's only slot until its gate is opened."""

    def __init__(self, rig, servers, server, path):
        self.key, self.gate = rig.key("single"), rig.folder / next(_gates)
        self.other = servers["sync" if server == "threads" else "threads"]
        path += f"{'&' if '?' in path else '?'}gate={self.gate.name}"
        self.connection = send(servers[server], path, self.key)
        eventually(self.gate.with_suffix(".entered").exists, within=30)

    def is_free(self):
        return {200: True, 429: False}[get(self.other, self.key).status]


@pytest.mark.parametrize(("server", "path"), [*STREAMS, ("uvicorn", "/async-slow/")])
def test_a_slot_is_held_until_the_response_is_sent(rig, servers, server, path):
    call = Call(rig, servers, server, path)
    assert not any(call.is_free() for _ in range(5))
    call.gate.touch()
    assert receive(call.connection).body.endswith(b"done")
    eventually(call.is_free, SOON)


@pytest.mark.parametrize(
    ("server", "path"),
    [
        *(case for case in STREAMS if case != ("uvicorn", "/stream/")),
        ("uvicorn", "/async-stream/?size=8000000"),  # cancelled while the server sends
        ("mixed", "/async-stream/?size=8000000"),
        ("uvicorn", "/async-slow/"),
    ],
)
def test_a_disconnect_frees_the_slot(rig, servers, server, path):
    call = Call(rig, servers, server, path)
    assert not call.is_free()
    call.connection.close()
    try:
        eventually(call.is_free, SOON)
    finally:
        call.gate.touch()


@pytest.mark.parametrize(
    ("server", "path"), [("sync", "/slow/"), ("uvicorn", "/slow/"), ("uvicorn", "/stream/")]
)
def test_work_that_a_disconnect_cannot_stop_keeps_the_slot_to_its_end(rig, servers, server, path):
    call = Call(rig, servers, server, path)
    call.connection.close()
    assert statuses(servers["uvicorn"], None, 3, "/ping/") == [200] * 3  # so its loop has noticed
    assert not call.is_free()
    call.gate.touch()
    eventually(call.is_free, SOON)


@pytest.mark.parametrize(("server", "path"), STREAMS)
def test_a_stream_that_raises_frees_the_slot(rig, servers, server, path):
    call = Call(rig, servers, server, f"{path}?fail")
    assert not call.is_free()
    call.gate.touch()
    eventually(call.is_free, SOON)
    call.connection.close()


@pytest.mark.parametrize("server", ["sync", "uvicorn", "mixed"])
@pytest.mark.parametrize("read", [True, False])
def test_a_large_body_holds_the_slot_while_the_client_is_slow(rig, servers, server, read):
    call = Call(rig, servers, server, "/large/")
    eventually(lambda: answered([call.connection]))
    assert not call.is_free()
    if read:
        assert len(receive(call.connection).body) == 32_000_000
    call.connection.close()
    eventually(call.is_free, SOON)


def test_a_slot_outlasts_its_lifetime_while_in_use_and_lapses_after_a_kill(rig, tmp_path):
    with Rig(tmp_path, rig.redis.url.replace("/0", "/1"), SHORT_LIVED) as site:
        servers = {"sync": site.gunicorn(), "threads": site.gunicorn()}
        worker = get(servers["sync"], site.key("roomy")).pid
        call = Call(site, servers, "sync", "/slow/")
        until = time.monotonic() + LIFETIME * 1.5
        eventually(lambda: call.is_free() or time.monotonic() > until, every=0.1)
        assert time.monotonic() > until
        os.kill(worker, signal.SIGKILL)
        eventually(call.is_free, LIFETIME)
        call.connection.close()


def test_held_requests_leave_the_event_loop_free_and_are_served_in_turn(rig, servers):
    url, patient, paced = servers["uvicorn"], rig.key("patient"), rig.key("paced")
    assert get(url, patient).status == 200
    held = [send(url, "/async-slow/", patient) for _ in range(5)]  # for 5 to 25 s
    began = time.monotonic()
    calls = [send(url, "/async-slow/", paced) for _ in range(4)]
    assert [receive(call).status for call in calls] == [200] * 4
    assert time.monotonic() - began >= 0.59
    assert len(answered(held)) <= 1
    for call in held:
        call.close()


def test_one_client_cannot_park_every_sync_worker(rig, tmp_path):
    with Rig(tmp_path, rig.redis.url.replace("/0", "/2")) as site:
        url, patient = site.gunicorn("--workers", 2), site.key("patient")
        acquaint([url, url], site.key("roomy"))
        assert get(url, patient).status == 200
        clients = ThreadPoolExecutor(6)
        calls = [clients.submit(get, url, patient) for _ in range(6)]
        clients.shutdown(wait=False)
        eventually(lambda: sum(call.done() for call in calls) >= 5)
        assert [call.result().status for call in calls if call.done()] == [429] * 5
        assert get(url, site.key("roomy")).status == 200
        assert not all(call.done() for call in calls)  # the one that is held
