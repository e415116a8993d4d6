"""The keys, users or accounts that this process has seen lately."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ratelimits.policy.callers import Caller
from ratelimits.subjects import Kind

FRESH_FOR = 55.0
REFRESH_AHEAD = 20.0
MAX_ENTRIES = 250_000
MAX_IDLE = 2000  # callers that are kept fresh with no call since they were last read
_IDLE_ROUNDS = 10  # for this many readings
_KEEP_STALE = 300.0  # seconds, in case SQL fails
_BATCH = 500

Reader = Callable[[str, Collection[Any]], Iterable[tuple[Any, Caller]]]


@dataclass(slots=True)
class Entry:
    caller: Caller
    fresh_until: float


class Directory:
    """Callers in use are read again before they go stale. The rest cost nothing until they call."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._entries: dict[Any, Entry] = {}  # in the order in which they were read
        self._names: dict[str, set[Any]] = {}  # by each subject whose edits affect them
        self._wanted: dict[Any, int] = {}  # the names to keep fresh, and their readings since use
        self._dropped: deque[Any] = deque(maxlen=MAX_IDLE)  # by edits, and to be read again
        self._generation = 0
        self._changing = threading.Lock()
        self._refreshed = time.monotonic()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: Any) -> bool:
        return name in self._entries

    def get(self, name: Any) -> Caller | None:
        """Without SQL. None if the name is unknown here or is due to be read again."""
        entry = self._entries.get(name)
        if entry is None or time.monotonic() > entry.fresh_until:
            return None
        self._wanted[name] = 0
        return entry.caller

    def last_known(self, name: Any, for_seconds: float) -> Caller | None:
        """For when SQL fails."""
        if entry := self._entries.get(name):
            entry.fresh_until = time.monotonic() + for_seconds
        return entry.caller if entry else None

    def load(self, using: str, names: Collection[Any]) -> dict[Any, Caller]:
        generation, started = self._generation, time.monotonic()
        found = dict(self._read(using, names))
        with self._changing:
            for name in names:
                if name not in found:
                    self._remove(name)
                # If an edit came meanwhile, the rows may be older than it. Keeping them, even as
                # stale, would bring a revoked key back when SQL fails.
                elif generation == self._generation:
                    self._add(name, Entry(found[name], started + FRESH_FOR))
        return found

    def _add(self, name: Any, entry: Entry) -> None:
        readings = self._wanted.get(name, 1)
        self._remove(name)
        if len(self._entries) >= MAX_ENTRIES:
            for oldest in list(itertools.islice(self._entries, MAX_ENTRIES // 10)):
                self._remove(oldest)
        self._entries[name], self._wanted[name] = entry, readings
        for subject in _subjects(entry.caller):
            self._names.setdefault(subject, set()).add(name)

    def _remove(self, name: Any) -> None:
        self._wanted.pop(name, None)
        if entry := self._entries.pop(name, None):
            for subject in _subjects(entry.caller):
                self._names[subject].remove(name)
                if not self._names[subject]:
                    del self._names[subject]

    def drop(self, subject: str | None) -> None:
        """Forget the callers that an edit of this account, user or key affects, or else all."""
        with self._changing:
            self._generation += 1
            for name in list(self._names.get(subject, ()) if subject else self._entries):
                if name in self._wanted:
                    self._dropped.append(name)
                self._remove(name)

    def due(self) -> Iterator[list[Any]]:
        """Batches of names to read again now."""
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        names = [name for name in dropped if name not in self._entries] + self._ageing()
        for start in range(0, len(names), _BATCH):
            yield names[start : start + _BATCH]

    def _ageing(self) -> list[Any]:
        """Those that will soon be stale. Drops the entries that have long been so."""
        now = time.monotonic()
        if now - self._refreshed < REFRESH_AHEAD / 4:
            return []
        self._refreshed, names, room = now, [], MAX_IDLE
        with self._changing:
            old = itertools.takewhile(
                lambda name: self._entries[name].fresh_until < now - _KEEP_STALE, self._entries
            )
            for name in list(old):
                self._remove(name)
        for name, readings in self._wanted.copy().items():
            entry = self._entries.get(name)
            room -= readings > 0
            if entry and entry.fresh_until - now >= REFRESH_AHEAD:
                continue
            if entry and (readings == 0 or (room >= 0 and readings < _IDLE_ROUNDS)):
                self._wanted[name] = readings + 1
                names.append(name)
            else:
                self._wanted.pop(name, None)
        return names


def _subjects(caller: Caller) -> set[str]:
    subjects: set[str] = {caller.subject}
    if caller.user_id is not None:
        subjects.add(Kind.USER.of(caller.user_id))
    if caller.key:
        subjects.add(Kind.KEY.of(caller.key.id))
    return subjects
