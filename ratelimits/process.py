"""State and background threads that belong to one process, and are rebuilt after a fork."""

import atexit
import functools
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger("ratelimits")

_WAIT_FOR_JOB = 2.0

_built: dict[Callable[[], Any], Any] = {}
_getters: list[Any] = []
_building: dict[int, Any] = {}  # by process id, and made late like the values


def per_process(build: Callable[[], T]) -> Callable[[], T]:
    """Return a getter that builds its value once in each process, on first use.

    Building late means that locks and sockets are made after gevent has patched them. A value
    with a `close()` method has it called when the process stops or is `reset()`.
    """

    @functools.cache
    def get() -> T:
        with _building.setdefault(os.getpid(), threading.RLock()):
            if build not in _built:
                _built[build] = build()
            value: T = _built[build]
            return value

    _getters.append(get)
    return get


def reset() -> None:
    """Close and forget every per-process value, the newest first."""
    while _built:
        newest = next(reversed(_built))
        if close := getattr(_built[newest], "close", None):
            close()
        del _built[newest]
    _forget()


def _forget() -> None:
    _building.clear()
    _built.clear()
    for getter in _getters:
        getter.cache_clear()


@atexit.register
def _at_exit() -> None:
    Every.paused = True  # closing one value may build another, too late to start a thread
    reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


class Every:
    """Run `job` on a daemon thread every so many seconds, until stopped."""

    paused = False  # set by ratelimits.testing, where no thread may touch the test's database

    def __init__(self, seconds: float, job: Callable[[], None]) -> None:
        self._seconds, self._job = seconds, job
        self._stopped, self._running = threading.Event(), threading.RLock()
        self._pid = os.getpid()
        if not Every.paused:
            name = f"ratelimits {job.__qualname__}"
            threading.Thread(target=self._loop, name=name, daemon=True).start()

    def stop(self) -> None:
        """Waits a moment for a run under way, which the process's exit would cut short."""
        self._stopped.set()
        if self._running.acquire(timeout=_WAIT_FOR_JOB):
            self._running.release()

    def _loop(self) -> None:
        while not self._stopped.wait(self._seconds):
            # Under gevent a fork copies this greenlet, with the parent's sockets. The copy sleeps
            # for good, because `threading` has forgotten it and would raise if it ended.
            if os.getpid() != self._pid:
                threading.Event().wait()
            try:
                with self._running:
                    self._job()
            except Exception:  # the thread must outlive any one failure
                logger.exception("%s failed", self._job.__qualname__)
                self._stopped.wait(1)
