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
_TICK = 0.025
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


class JobThread:
    """Runs a job that may block. It outlasts each run, so that the next can use its connection."""

    def __init__(self, job: Job) -> None:
        self._job, self._woken = job, threading.Event()
        self._started = self._stopped = False

    def wake(self) -> bool:
        """False if no thread can be had."""
        self._woken.set()
        if not self._started:
            self._started = True
            if not _start_thread(self._serve):
                self._started = False
                return False
        return True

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
                    if woken and not self._stopped and self._job.claim():
                        self._job.run()
                    sql.tidy(keep=not in_test_run())  # whose database is about to be dropped
        finally:
            self._started = False


class Scheduler:
    paused = False  # set by ratelimits.testing, where no job may touch the test's database

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._threads: dict[Job, JobThread] = {}
        self._stopped = False
        self._seen_alive = float("inf")

    def add(self, seconds: float, work: Callable[[], object], may_block: bool = False) -> None:
        """A job that `may_block`, on SQL or on a server that is down, holds up no other."""
        if Scheduler.paused or self._stopped:
            return
        job = Job(seconds, work, may_block)
        if may_block:
            self._threads[job] = JobThread(job)
        self._jobs.append(job)
        if self._jobs[0] is job:
            self._seen_alive = monotonic()
            if not _start_thread(self._loop):
                self._seen_alive = float("-inf")

    def run_overdue(self) -> None:
        """Do the thread's work if it does none, as under uWSGI's default or between serverless
        invocations."""
        if monotonic() - self._seen_alive > STALLED_AFTER:
            for job in self._jobs:
                if job.claim():
                    job.run(_REST_IN_REQUESTS)

    def stop(self) -> None:
        self._stopped = True
        for thread in list(self._threads.values()):
            thread.stop()
        retire(self._jobs)

    def _loop(self) -> None:
        pid, never = os.getpid(), threading.Event()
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
                    handed_over = job.may_block and self._threads[job].wake()
                    if not handed_over and job.claim():
                        job.run()
            finally:
                self._seen_alive = monotonic()


def retire(jobs: list[Job]) -> None:
    """Waits a moment for the runs under way, which the process's exit would cut short."""
    deadline = monotonic() + _WAIT_FOR_JOB
    for job in jobs:
        job.running.acquire(timeout=max(deadline - monotonic(), 0))  # and never released


def in_test_run() -> bool:
    """Django's test runner and pytest-django both give `mail` an outbox."""
    return hasattr(mail, "outbox")


def _sleep_if_forked(pid: int) -> None:
    """Under gevent a fork copies each greenlet, with the parent's sockets. The copy sleeps for
    good, because `threading` has forgotten it and would raise if it ended."""
    if os.getpid() != pid:
        threading.Event().wait()


def _start_thread(target: Callable[[], None]) -> bool:
    if "uwsgi" in sys.modules and not getattr(sys.modules["uwsgi"], "has_threads", False):
        return False  # it would run only during requests, and stop in the middle of a job
    with contextlib.suppress(RuntimeError):  # the host allows no more threads, or none
        threading.Thread(target=target, name="ratelimits", daemon=True).start()
        return True
    return False
