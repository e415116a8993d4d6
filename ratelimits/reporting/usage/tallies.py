"""Counting what was served. A request appends one tuple; a thread adds them up and sends them."""

import collections
import secrets
import threading
import time
from collections import deque
from itertools import repeat, starmap
from typing import TypeVar

from ratelimits import runtime, schemas
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage import metrics
from ratelimits.reporting.usage.batches import SHADOW, Charge, Event
from ratelimits.reporting.usage.inbox import Batch, Inbox
from ratelimits.reporting.usage.recovery import claims
from ratelimits.reporting.usage.recovery.keeper import Backlog, Keeper
from ratelimits.reporting.usage.slow_calls import SlowCalls
from ratelimits.reporting.usage.sums import Sums

T = TypeVar("T")

_TICK = 0.05
_SEND_EVERY = 0.5  # and the keeper's tick makes it a second until SQL has a call
_MAX_EVENTS = 50_000  # in one batch


class Tallies:
    def __init__(self) -> None:
        room = 200_000 if schemas.has_tables() else 0
        self.events: deque[Event] = deque(maxlen=room)
        self.charges: deque[Charge] = deque(maxlen=room)
        self.slow_calls = SlowCalls()
        self._store = store()  # built first, so closed last
        notices()
        self._inbox = Inbox(self._store)
        self.keeper = Keeper(self._store)
        self._name, self._number = secrets.token_hex(8), 0
        self._claimed, self._stalls = 0, False  # as its batches have said so far
        self._is_closing = False
        self._unsent = Backlog()
        self._increases = collections.Counter[str]()  # of metrics, that no batch carries yet
        self._sending: tuple[Batch, dict[str, int]] | None = None  # Redis may have it already
        self._lock = threading.Lock()
        self._open(first_turn=0)
        runtime.every(_TICK, self.tick)
        if runtime.stalls():  # SQL must know before this process goes quiet with a call untold
            self.flush()

    def _open(self, first_turn: int) -> None:
        self._sums, self._count, self._degraded = Sums(first_turn), 0, 0
        self._times: list[float] = []
        self._opened = time.monotonic()

    def tick(self) -> None:
        """Send twice a second, and as soon as the process is idle or an outage is over."""
        with self._lock:
            idle, age = not self._gather(), time.monotonic() - self._opened
            outage_over = self._degraded and not self._store.is_down
            due = age >= _SEND_EVERY or self._count >= _MAX_EVENTS
            if due or outage_over or (idle and not self._sending):
                self._seal()
            self._send()

    def flush(self) -> None:
        """Seal a batch, and send Redis what it will take."""
        with self._lock:
            self._gather()
            self._seal()
            self._send()

    def _gather(self) -> bool:
        self.charges.extend(self.slow_calls.changes())
        if not (self.events or self.charges):
            return False
        if not self._count:
            self._opened = time.monotonic()
        events, charges = _drain(self.events), _drain(self.charges)
        self._count += len(events) + len(charges)
        self._sums.add(events)
        self._sums.add_charges(charges)
        times = [event.deciding for event in events if event.outcome != SHADOW]
        self._times += times
        if self._store.is_down:
            self._degraded += len(times)
        return True

    def _seal(self) -> None:
        stalls = runtime.stalls() and not self._is_closing
        is_overdue = time.monotonic() - self._opened >= claims.RENEW_EVERY
        must_say_it_lives = is_overdue and (self._claimed or stalls)
        if not (self._count or must_say_it_lives or stalls != self._stalls):
            return
        sums, times, degraded = self._sums, self._times, self._degraded
        self._open(sums.turns.current + 1)
        self._number += 1
        contents = sums.contents(brief=self.keeper.unsaved.is_filling)
        self._claimed += sum(claim.units for claim in contents.claims)
        self._stalls = stalls
        batch = Batch(self._name, self._number, contents._replace(stalls=stalls).pack())
        self.keeper.keep(batch)
        self._unsent.forget(self.keeper.saved_up_to)
        self._unsent.add(batch)
        self._increases.update(metrics.increases(contents.tallies, times, degraded))

    def _send(self) -> None:
        try:
            self._push()
            for batch in self._unsent.batches():
                self._sending, self._increases = (batch, self._increases), collections.Counter()
                self._unsent.forget(batch.number)
                self._push()
        except Unavailable:
            self.keeper.redis_failed = True

    def _push(self) -> None:
        if self._sending:
            self._inbox.push(*self._sending)
            self._sending = None

    def close(self) -> None:
        self._is_closing = True
        self.flush()
        self.keeper.close()


def _drain(queue: deque[T]) -> list[T]:
    """Take what is there, while other threads go on appending."""
    return list(starmap(queue.popleft, repeat((), len(queue))))


tallies = runtime.part(Tallies)
