"""The one owner of a process's state: its connections, caches and background jobs.

Where django-tenants gives each schema this app's tables, each schema has parts of its own. All
share the connections and the scheduler.
"""

import atexit
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from ratelimits import schemas
from ratelimits.scheduler import Job, Scheduler, retire

T = TypeVar("T")
Parts = dict[Callable[[], Any], Any]
logger = logging.getLogger("ratelimits")

IDLE_AFTER = 120.0  # seconds without use, by when all that a schema has cached is stale anyway
_IDLE_PAUSE = 10.0  # between the runs of an idle schema's jobs

_housekeeping = ContextVar("ratelimits.housekeeping", default=False)
_building_shared = ContextVar("ratelimits.building_shared", default=False)


class Schema:
    """One schema's parts and jobs."""

    def __init__(self, name: str) -> None:
        self.name, self.used_at = name, monotonic()
        self.parts: Parts = {}
        self.jobs: dict[object, list[Job]] = {}  # by kind

    def run(self, work: Callable[[], object]) -> None:
        with visiting(self.name):
            if work() is True:
                self.used_at = monotonic()

    def close(self) -> None:
        retire([job for jobs in self.jobs.values() for job in jobs])
        with visiting(self.name):
            _close(self.parts)


class Runtime:
    """A fork, a change of settings and each test replace it with an empty one."""

    def __init__(self) -> None:
        self.parts: Parts = {}
        self.schemas: dict[str, Schema] = {}
        self.scheduler, self.pid = Scheduler(), os.getpid()
        self._kinds: set[object] = set()
        self._locks: dict[str, Any] = {}

    def find(self, make: Callable[[], T], is_shared: bool) -> T:
        parts = self.parts if is_shared or not schemas.layout().apart else self._schema().parts
        if make not in parts:
            # The lock is made this late, like the parts' own, so that gevent has patched it.
            with self._locks.setdefault("build", threading.RLock()):
                if make not in parts:
                    with _setting(_building_shared, is_shared):
                        parts[make] = make()
        value: T = parts[make]
        return value

    def _schema(self) -> Schema:
        name = schemas.current()
        schema = self.schemas.get(name) or self.schemas.setdefault(name, Schema(name))
        if not _housekeeping.get():
            schema.used_at = monotonic()
        return schema

    def every(self, seconds: float, work: Callable[[], object], may_block: bool) -> None:
        if _building_shared.get() or not schemas.layout().apart:
            self.scheduler.add(seconds, work, may_block)
        elif schemas.has_tables() or not may_block:
            schema, kind = self._schema(), (getattr(work, "__func__", work), seconds)
            job = Job(seconds, functools.partial(schema.run, work), may_block)
            schema.jobs.setdefault(kind, []).append(job)
            if kind not in self._kinds:
                self._kinds.add(kind)
                self.scheduler.add(seconds, functools.partial(self._in_turn, kind), may_block)

    def _in_turn(self, kind: object) -> None:
        """One job does its kind of work for all schemas, so more of them need no more threads."""
        for schema in list(self.schemas.values()):
            now = monotonic()
            pause = _IDLE_PAUSE if now - schema.used_at > IDLE_AFTER else 0
            for job in schema.jobs.get(kind, ()):
                if now >= job.due + pause and job.claim():
                    job.run()

    def close_schema(self, name: str) -> None:
        if schema := self.schemas.get(name):
            schema.close()
            self.schemas.pop(name, None)

    def close(self) -> None:
        self.scheduler.stop()
        for name in list(self.schemas):
            self.close_schema(name)
        _close(self.parts)


def _close(parts: Parts) -> None:
    """Each before those that it was built on."""
    while parts:
        newest = next(reversed(parts))
        try:
            if close := getattr(parts[newest], "close", None):
                close()
        except Exception:  # the others may still have something to send
            logger.exception("%r could not be closed", parts[newest])
        del parts[newest]


@contextmanager
def _setting(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


_current = Runtime()


def part(make: Callable[[], T], is_shared: bool = False) -> Callable[[], T]:
    """Return a getter for one part of the runtime, which `make` builds on first use.

    A part with a `close()` method has it called when the process stops or is `reset()`.
    """

    def get() -> T:
        try:
            return _current.parts[make]  # type: ignore[no-any-return]
        except KeyError:
            pass
        return _current.find(make, is_shared)

    return get


def shared(make: Callable[[], T]) -> Callable[[], T]:
    """A `part` that holds nothing of any tenant's, so that one serves every schema."""
    return part(make, is_shared=True)


def per_schema_cache(size: int) -> Callable[[Callable[[Any], T]], Callable[[Any], T]]:
    """A small `lru_cache` of policy values, so that one schema does not push out another's."""

    def decorate(function: Callable[[Any], T]) -> Callable[[Any], T]:
        cache = functools.lru_cache(size)
        if not schemas.layout().apart:
            return cache(function)
        own = part(lambda: cache(function))
        return lambda value: own()(value)

    return decorate


def every(seconds: float, job: Callable[[], object], may_block: bool = False) -> None:
    """Run `job` in the background for as long as this runtime lasts. See `Scheduler.add`.

    A schema's jobs run in that schema, and seldom while it is idle, unless one returns True.
    """
    _current.every(seconds, job, may_block)


@contextmanager
def visiting(schema: str) -> Iterator[None]:
    """Work in a schema without that counting as use of it."""
    with schemas.inside(schema), _setting(_housekeeping, True):
        yield


def run_overdue_jobs(**kwargs: Any) -> None:
    """A receiver of `request_started`, for servers in which background threads do not run."""
    if _current.pid != os.getpid():  # uWSGI forks without running Python's hooks
        _replace()
    _current.scheduler.run_overdue()


def stalls() -> bool:
    """See `Scheduler.stalls`."""
    return _current.scheduler.stalls


def reset_schema() -> None:
    """`reset`, for the current schema alone if each has its own parts."""
    if schemas.layout().apart:
        _current.close_schema(schemas.current())
    elif not schemas.current():
        reset()


@atexit.register
def reset() -> None:
    """Send what is buffered, close everything, and start again from nothing."""
    if _current.pid == os.getpid():
        _current.close()
    _replace()


def _replace() -> None:
    global _current
    _current = Runtime()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace)  # what the child has inherited is the parent's
