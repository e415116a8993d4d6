"""Counts are exact, and nothing buffered is lost, under every kind of server and worker."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import SyncToAsync, async_to_sync
from celery import Celery
from django.http import HttpResponse
from django.test import AsyncClient
from django.urls import path

from ratelimits.engine.backends.node import Node
from tests.support.docs import example
from tests.support.live_site.rig import (
    Rig,
    answered,
    constants,
    get,
    receive,
    send,
    state,
    statuses,
)
from tests.support.policy import keyed_client, make_account, make_plan
from tests.support.servers import eventually

PATIENT = "RATELIMITS['TIMEOUT'] = 20\n"
ONLY_AT_EXIT = constants(**{"reporting.usage.tallies._TICK": 3600})
USED_BEFORE_THE_FORK = """
def when_ready(server):
    from django.test import Client
    from ratelimits import limiter
    assert Client().get("/plain/").status_code == 200
    assert not limiter.hit("parent", "1/hour").degraded
"""
GUNICORN = {
    "sync": ([], ""),
    "threads": (["--threads", 4], ""),
    "gevent": (["-k", "gevent"], ""),
    "preload": (["--preload", "--threads", 4], USED_BEFORE_THE_FORK),
    "gevent preload": (
        ["--preload", "-k", "gevent"],
        example("production", "gevent") + USED_BEFORE_THE_FORK,
    ),
}


@pytest.fixture
def site(own_redis, tmp_path):
    with Rig(tmp_path, own_redis.url, PATIENT + ONLY_AT_EXIT) as started:
        yield started


def start(site, server):
    """With two workers."""
    if server == "uvicorn":
        return site.uvicorn("--workers", 2, "--no-access-log")
    arguments, config = GUNICORN[server]
    (site.folder / "gunicorn.conf.py").write_text(config)
    return site.gunicorn("--workers", 2, *arguments)


def stop(process):
    process.terminate()
    process.wait(60)
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("server", [*GUNICORN, "uvicorn"])
def test_workers_share_a_limit_and_flush_their_tallies_when_stopped(site, server):
    url, key, warm = start(site, server), site.key("hundred"), site.key("roomy")
    with ThreadPoolExecutor(12) as clients:

        def crowd(key, count):
            paths = ["/plain/", "/api/lookup/"] * (count // 2)
            return list(clients.map(lambda path: get(url, key, path), paths))

        eventually(lambda: len({answer.pid for answer in crowd(warm, 24)}) == 2, within=60)
        answers = crowd(key, 160)
    assert sorted(answer.status for answer in answers) == [200] * 100 + [429] * 60
    assert not any(answer.degraded for answer in answers)
    eventually(lambda: state(url)["processes"] >= 2)  # each worker has its own threads
    stop(site.processes[0])
    assert site.tallied(key) == 160


def test_tallies_are_flushed_when_a_process_goes_idle(own_redis, tmp_path):
    never_due = constants(**{"reporting.usage.tallies._SEND_EVERY": 3600})
    with Rig(tmp_path, own_redis.url, PATIENT + never_due) as site:
        url, key = site.gunicorn(), site.key("roomy")
        assert statuses(url, key, 7) == [200] * 7
        eventually(lambda: site.tallied(key) == 7, within=30)


def test_2000_attempts_from_4_processes_of_8_threads_admit_exactly_100(site):
    key = site.key("daily")
    contenders = site.start("tests.support.live_site.contend", key.secret, key.account_id)
    assert contenders.wait(120) == 0, contenders.log.read_text()
    assert json.loads(contenders.log.read_text().splitlines()[-1]) == {
        "statuses": {"200": 100, "429": 1900},
        "spent": {"day": 100, "hour": 100},
    }


def test_a_task_is_paced_across_prefork_workers_which_flush_when_stopped(site, own_redis):
    key, calls = site.key("roomy"), site.folder / "calls"
    options = ["--concurrency", 3, "--without-mingle", "--without-gossip", "--without-heartbeat"]
    worker = site.start("celery", "-A", "tests.support.live_site.worker", "worker", *options)
    with Celery(broker=own_redis.url, set_as_current=False) as app:
        for _ in range(30):
            app.send_task("tests.support.live_site.worker.send_sms", [key.secret])
    eventually(lambda: calls.exists() and calls.read_text().count("\n") == 30, within=30)
    stop(worker)
    times, pids = zip(*sorted(map(str.split, calls.read_text().splitlines())), strict=True)
    assert len(set(pids)) > 1
    # Any 23 calls hold 20 turns, even if each of the 3 workers was late to note one.
    assert all(float(b) - float(a) >= 0.95 for a, b in zip(times, times[22:], strict=False))
    assert site.tallied(key) == 30


def test_the_event_loop_serves_others_while_a_request_waits_for_redis(site, own_redis):
    url, key = site.uvicorn(), site.key("roomy")
    assert statuses(url, key, 2, "/async-slow/") == [200, 200]
    own_redis.freeze()
    waiting = [send(url, "/async-slow/", key) for _ in range(3)]
    assert statuses(url, None, 10, "/ping/") == [200] * 10
    assert not answered(waiting)
    own_redis.thaw()
    assert [receive(call)[:2] for call in waiting] == [(200, False)] * 3


async def view(request):
    return HttpResponse()


urlpatterns = [path("", view)]


@pytest.mark.urls(__name__)
def test_a_warm_async_request_makes_no_thread_hop_and_no_blocking_call(
    transactional_db, redis_server, settings, monkeypatch, django_assert_num_queries
):
    secret = keyed_client(make_account(make_plan("3/hour", "2 concurrent"))).secret
    make_plan("3/hour", slug="anonymous", default_for="anonymous")
    settings.MIDDLEWARE = ["ratelimits.middleware.RateLimitMiddleware"]
    hops, blocked, hop = set(), [], SyncToAsync.__call__

    def noted(self, *arguments, **options):
        hops.add(self.func.__module__.partition(".")[0])
        return hop(self, *arguments, **options)

    @async_to_sync
    async def served(times):
        keys = [{"X-API-Key": secret}, {}] * times
        return [(await AsyncClient().get("/", headers=key)).status_code for key in keys]

    monkeypatch.setattr(SyncToAsync, "__call__", noted)
    assert served(1) == [200, 200]
    assert "ratelimits" in hops  # a cold request reads SQL in a thread
    hops.clear()
    with monkeypatch.context() as patch, django_assert_num_queries(0):
        patch.setattr(Node, "send", lambda *arguments: blocked.append(arguments))
        assert served(3) == [200] * 4 + [429] * 2
    assert (hops, blocked) == ({"django"}, [])


GEVENT_AFTER_IMPORT = """
import django
django.setup()
from ratelimits import runtime
import os, gevent, gevent.monkey
gevent.monkey.patch_all()
from tests.support.servers import eventually

built, ran = [], []
getter = runtime.part(lambda: gevent.sleep(0.01) or built.append(1))
gevent.joinall([gevent.spawn(getter) for _ in range(5)])
assert built == [1], built

runtime.every(0.01, lambda: ran.append(os.getpid()))
child = os.fork()
own = []
runtime.every(0.01, lambda: own.append(1))
eventually(lambda: len(own) > 3)  # by when the first job has had its turns too
if not child:
    os._exit(os.getpid() in ran)
assert ran and os.waitpid(child, 0)[1] == 0
"""


def test_under_gevent_a_value_is_built_once_and_a_fork_copies_no_job():
    subprocess.run([sys.executable, "-c", GEVENT_AFTER_IMPORT], check=True, timeout=60)
