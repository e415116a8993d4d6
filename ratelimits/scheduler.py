"""A process's background jobs, run by threads or, where threads do not run, by requests."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic

from django.core import mail

from ratelimits.job_connections import IDLE_AFTER, JobConnections

logger = logging.getLogger("ratelimits")

STALLED_AFTER = 1.0  # seconds without a sign of life from the thread
_LONG_STALL = 10.0  # no busy thread is that late
_TICK = 0.025
_HELD_UP_AFTER = 0.2  # seconds behind other jobs; then one that may block gets a thread of its own
_PAUSE_AFTER_FAILURE = 1.0
_WAIT_FOR_JOB = 2.0
_REST_IN_REQUESTS = 4  # times as long as a job took, so a slow one gets a fifth of a worker


class Job:
    def __init__(self, seconds: float, work: Callable[[], object], may_block: bool) -> None:
        self.seconds, self.work, self.may_block = seconds, work, may_block
        self.due = monotonic() + seconds
        self.running = threading.Lock()

    @property
    def is_ready(self) -> bool:
        return monotonic() >= self.due and not self.running.locked()

    def claim(self) -> bool:
        """Whether it is due and idle. If so, the caller must `run` it."""
        return monotonic() >= self.due and self.running.acquire(blocking=False)

    def run(self, rest: float = 0) -> None:
        pause, started = self.seconds, monotonic()
        try:
            self.work()
        except Exception:  # no one failure may end the thread, or a request
            logger.exception("The background job %r failed", self.work)
            pause += _PAUSE_AFTER_FAILURE
        finally:
            self.due = monotonic() + max(pause, rest * (monotonic() - started))
            self.running.release()


class SQLThread:
    """Runs the jobs that may block in turn, so that they share one connection and reuse it."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs, self._woken = jobs, threading.Event()
        self._started = self._stopped = False
        self._busy_since = float("inf")

    def wake(self) -> bool:
        """Whether it will soon run the jobs that are due."""
        if monotonic() - self._busy_since > _HELD_UP_AFTER:
            return False
        self._woken.set()
        if not self._started:
            self._started = True
            if not _start_thread(self._serve):
                self._started = False
        return self._started

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def _serve(self) -> None:
        pid = os.getpid()
        try:
            with JobConnections() as sql:
                while not self._stopped:
                    woken = self._woken.wait(IDLE_AFTER)
                    _sleep_if_forked(pid)
                    self._woken.clear()
                    self._busy_since, keep = monotonic(), not in_test_run()
                    for job in self._jobs if woken else ():
                        if job.may_block and not self._stopped and job.claim():
                            job.run()
                            _sleep_if_forked(pid)
                            sql.tidy(keep)
                    sql.tidy(keep)
                    self._busy_since = float("inf")
        finally:
            self._started, self._busy_since = False, float("inf")


class Scheduler:
    paused = False  # set by ratelimits.testing, where no job may touch the test's database

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._sql_thread: SQLThread | None = None  # made late, so that gevent has patched it
        self._stopped = False
        self._seen_alive, self._stalled_at = float("inf"), float("-inf")

    @property
    def stalls(self) -> bool:
        """Whether it has just turned out that the jobs wait long for requests."""
        return monotonic() - self._stalled_at < _LONG_STALL

    def add(self, seconds: float, work: Callable[[], object], may_block: bool = False) -> None:
        """A job that `may_block`, on SQL or on a server that is down, holds up only others that
        may, and those for no longer than _HELD_UP_AFTER."""
        if Scheduler.paused or self._stopped:
            return
        self._jobs.append(job := Job(seconds, work, may_block))
        if self._jobs[0] is job:
            self._seen_alive = monotonic()
            if not _start_thread(self._loop):
                self._seen_alive, self._stalled_at = float("-inf"), monotonic()

    def run_overdue(self) -> None:
        """Do the thread's work if it does none, as under uWSGI's default or between serverless
        invocations."""
        if (silent_for := monotonic() - self._seen_alive) > STALLED_AFTER:
            if silent_for > _LONG_STALL:
                self._stalled_at = monotonic()
            for job in self._jobs:
                if job.claim():
                    job.run(_REST_IN_REQUESTS)

    def stop(self) -> None:
        self._stopped = True
        if self._sql_thread:
            self._sql_thread.stop()
        retire(self._jobs)

    def _loop(self) -> None:
        pid, never = os.getpid(), threading.Event()
        sql_thread = self._sql_thread = SQLThread(self._jobs)
        while True:
            slept_at = monotonic()
            if never.wait(_TICK) or self._stopped:
                return
            _sleep_if_forked(pid)
            if monotonic() - slept_at > STALLED_AFTER:
                continue  # thawed for a request, which does the work before the process freezes
            self._seen_alive = float("inf")  # however long a job takes, it is no request's to do
            try:
                for job in (job for job in self._jobs if job.is_ready):
                    if job.may_block and sql_thread.wake():
                        continue
                    if job.claim() and not (job.may_block and _start_thread(_run_alone, job)):
                        job.run()
            finally:
                self._seen_alive = monotonic()


def retire(jobs: list[Job]) -> None:
    """Waits a moment for the runs under way, which the process's exit would cut short."""
    deadline = monotonic() + _WAIT_FOR_JOB
    for job in jobs:
        job.running.acquire(timeout=max(deadline - monotonic(), 0))  # and never released


def _run_alone(job: Job) -> None:
    with JobConnections():
        job.run()


def in_test_run() -> bool:
    """Django's test runner and pytest-django both give `mail` an outbox.

    They drop their database at the end, which a kept connection would prevent.
    """
    return hasattr(mail, "outbox")


def _sleep_if_forked(pid: int) -> None:
    """Under gevent a fork copies each greenlet, with the parent's sockets. The copy sleeps for
    good, because `threading` has forgotten it and would raise if it ended."""
    if os.getpid() != pid:
        threading.Event().wait()


def _start_thread(target: Callable[..., None], *args: object) -> bool:
    if "uwsgi" in sys.modules and not getattr(sys.modules["uwsgi"], "has_threads", False):
        return False  # it would run only during requests, and stop in the middle of a job
    with contextlib.suppress(RuntimeError):  # the host allows no more threads, or none
        threading.Thread(target=target, args=args, name="ratelimits", daemon=True).start()
        return True
    return False
