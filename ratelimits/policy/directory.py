"""The keys, users and accounts that this process has seen lately."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ratelimits.policy.callers import Caller

FRESH_FOR = 55.0
REFRESH_AHEAD = 20.0
MAX_ENTRIES = 250_000
_IDLE_ROUNDS = 10  # refreshes without a use before an entry is dropped
_BATCH = 500

Reader = Callable[[str, Collection[Any]], Iterable[tuple[Any, Caller]]]


@dataclass(slots=True)
class Entry:
    caller: Caller
    fresh_until: float
    idle: int = 0


class Directory:
    def __init__(self, read: Reader) -> None:
        self._read = read
        self._entries: dict[Any, Entry] = {}
        self._generation = 0
        self._changing = threading.Lock()
        self._refreshed = time.monotonic()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, name: Any) -> Caller | None:
        """Without SQL. None if the name is unknown here or is due to be read again."""
        entry = self._entries.get(name)
        if entry is None or time.monotonic() > entry.fresh_until:
            return None
        entry.idle = 0
        return entry.caller

    def last_known(self, name: Any, for_seconds: float) -> Caller | None:
        """For when SQL fails."""
        if entry := self._entries.get(name):
            entry.fresh_until, entry.idle = time.monotonic() + for_seconds, 0
        return entry.caller if entry else None

    def __contains__(self, name: Any) -> bool:
        return name in self._entries

    def load(self, using: str, names: Collection[Any]) -> dict[Any, Caller]:
        generation, started = self._generation, time.monotonic()
        found = dict(self._read(using, names))
        with self._changing:
            for name in names:
                if name not in found:
                    self._entries.pop(name, None)
            # If a change came meanwhile, the rows may be older than it. Keeping them, even as
            # stale, would bring a revoked key back when SQL fails.
            if generation == self._generation:
                self._keep(found, started + FRESH_FOR)
        return found

    def _keep(self, found: dict[Any, Caller], fresh_until: float) -> None:
        if len(self._entries) >= MAX_ENTRIES and any(name not in self._entries for name in found):
            for name in list(self._entries)[: MAX_ENTRIES // 10]:
                self._entries.pop(name, None)
        for name, caller in found.items():
            old = self._entries.get(name)
            self._entries[name] = Entry(caller, fresh_until, old.idle if old else 0)

    def drop(self, affected: Callable[[Caller], bool]) -> None:
        with self._changing:
            self._generation += 1
            for name, entry in list(self._entries.items()):
                if affected(entry.caller):
                    self._entries.pop(name, None)

    def due(self) -> Iterable[list[Any]]:
        """Batches of names to read again before they go stale. Drops those out of use."""
        now = time.monotonic()
        if now - self._refreshed < REFRESH_AHEAD / 4:
            return ()
        self._refreshed = now
        names = []
        for name, entry in list(self._entries.items()):
            if entry.fresh_until - now < REFRESH_AHEAD:
                entry.idle += 1
                if entry.idle > _IDLE_ROUNDS:
                    self._entries.pop(name, None)
                else:
                    names.append(name)
        remaining = iter(names)
        return iter(lambda: list(itertools.islice(remaining, _BATCH)), [])
