"""Process state and background jobs, where threads run and where they do not."""

import functools
import itertools
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from django.core.signals import request_started

from ratelimits import limiter, runtime, scheduler
from ratelimits.engine.store import store
from tests.support.policy import keyed_client, make_account, make_plan, statuses
from tests.support.servers import eventually

pytestmark = pytest.mark.usefixtures("background")


@pytest.fixture
def no_threads(monkeypatch):
    """Threads start but never run. Call the result to let seconds pass for the scheduler."""
    now = [time.monotonic()]
    monkeypatch.setattr(scheduler, "_start_thread", lambda *arguments: True)
    monkeypatch.setattr(scheduler, "monotonic", lambda: now[0])
    return lambda seconds: now.insert(0, now.pop() + seconds)


class Part:
    def __init__(self, closed, fails=False):
        self.closed, self.fails = closed, fails

    def close(self):
        self.closed.append(self)
        if self.fails:
            raise OSError


def test_with_no_threads_an_outage_ends_and_its_calls_are_charged(db, own_redis, no_threads):
    client = keyed_client(account := make_account(make_plan("100/month")))
    own_redis.kill()
    assert statuses(client, 3) == [200] * 3
    own_redis.start()
    no_threads(2)
    assert statuses(client, 1) == [200]
    assert store().server.down_since is None

    def left_after_more_requests():
        no_threads(2)
        runtime.run_overdue_jobs()
        return limiter.charge(account, 0).remaining

    eventually(lambda: left_after_more_requests() == 96)
    runtime.reset()  # while the database is there


def test_a_slow_job_leaves_most_of_a_workers_time_to_its_requests(no_threads):
    ran = []
    runtime.every(0.25, lambda: ran.append(no_threads(1)), may_block=True)
    for _ in range(400):  # requests of 0.1 s
        runtime.run_overdue_jobs()
        no_threads(0.1)
    assert 5 <= len(ran) <= 10


def test_under_uwsgi_with_threads_off_each_request_does_what_is_due(monkeypatch):
    monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(has_threads=0))
    ran, threads = [], set(threading.enumerate())
    runtime.every(0, lambda: ran.append(threading.current_thread()))
    assert runtime.stalls()
    runtime.run_overdue_jobs()
    assert ran == [threading.current_thread()]
    assert set(threading.enumerate()) <= threads


def test_only_a_long_wait_for_a_request_counts_as_a_stall(no_threads):
    runtime.every(1, lambda: None)
    for seconds, stalls in [(2, False), (60, True)]:
        no_threads(seconds)
        runtime.run_overdue_jobs()
        assert runtime.stalls() is stalls
    no_threads(60)
    assert not runtime.stalls()


def test_a_thread_that_was_frozen_leaves_the_work_to_the_request_that_thawed_it(monkeypatch):
    ticks, ran = itertools.count(step=60), []  # a minute passes whenever anyone looks
    monkeypatch.setattr(scheduler, "monotonic", lambda: next(ticks))
    runtime.every(1, lambda: ran.append(threading.current_thread()))
    eventually(lambda: next(ticks) > 6000, every=0.005)
    runtime.run_overdue_jobs()
    assert ran == [threading.current_thread()]


def test_requests_do_no_job_while_the_thread_is_only_busy(db, monkeypatch):
    entered, release, ran = threading.Event(), threading.Event(), []
    runtime.every(0, lambda: entered.set() or release.wait(30))
    runtime.every(0, lambda: ran.append(threading.current_thread()))
    assert entered.wait(30)
    monkeypatch.setattr(scheduler, "monotonic", lambda: time.monotonic() + 60)
    request_started.send(None)
    release.set()
    assert threading.current_thread() not in eventually(lambda: ran)


def test_a_job_that_fails_or_blocks_holds_up_no_other(caplog):
    release, ran = threading.Event(), []
    runtime.every(0, functools.partial(divmod, 1, 0))
    runtime.every(0, lambda: release.wait(30), may_block=True)
    runtime.every(0, lambda: ran.append(1))
    eventually(lambda: len(ran) > 2)
    release.set()
    assert "ZeroDivisionError" in caplog.text


def test_parts_close_newest_first_even_if_one_fails():
    closed = []
    built = [runtime.part(functools.partial(Part, closed, fails))() for fails in (0, 1, 0)]
    runtime.reset()
    assert closed == built[::-1]


@pytest.mark.parametrize("first", [runtime.run_overdue_jobs, runtime.reset])
def test_a_fork_that_runs_no_hooks_leaves_the_parents_parts_alone(monkeypatch, first):
    closed = []
    part = runtime.part(lambda: Part(closed))
    parents = part()
    monkeypatch.setattr("os.getpid", lambda: -1)
    first()
    assert part() is not parents
    assert closed == []
