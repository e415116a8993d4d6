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

_built: dict[Callable[[], Any], Any] = {}
_getters: list[Any] = []
_building = threading.RLock()


def per_process(build: Callable[[], T]) -> Callable[[], T]:
    """Return a getter that builds its value once in each process, on first use.

    Building late means that locks and sockets are made after gevent has patched them. A value
    with a `close()` method has it called when the process stops or is `reset()`.
    """

    @functools.cache
    def get() -> T:
        with _building:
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
    global _building
    _building = threading.RLock()
    _built.clear()
    for getter in _getters:
        getter.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
atexit.register(reset)


class Every:
    """Run `job` on a daemon thread every so many seconds, until stopped."""

    paused = False  # set by ratelimits.testing, where no thread may touch the test's database

    def __init__(self, seconds: float, job: Callable[[], None]) -> None:
        self._seconds, self._job = seconds, job
        self._stopped = threading.Event()
        if not Every.paused:
            name = f"ratelimits {job.__qualname__}"
            threading.Thread(target=self._loop, name=name, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _loop(self) -> None:
        while not self._stopped.wait(self._seconds):
            try:
                self._job()
            except Exception:  # the thread must outlive any one failure
                logger.exception("%s failed", self._job.__qualname__)
                self._stopped.wait(1)
