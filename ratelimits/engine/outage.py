"""Limiting without Redis: each process keeps to its share, and owes the quotas what it served."""

import functools
import threading
from collections.abc import Iterator
from dataclasses import replace

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, Counter
from ratelimits.engine.rates import BUCKETS

MAX_DEBTS = 100_000
_QUARTER_HOUR = 900  # every calendar window, in any time zone, starts on one


@functools.lru_cache(maxsize=1024)
def share(budget: Budget, processes: int, cost: int) -> Budget:
    """This process's part of each limit, rounded up.

    A call that costs more than the share, but fits the whole limit, passes while any of the
    share is left.
    """

    def shrink(counter: Counter) -> Counter:
        rate = counter.rate
        capacity = -(-rate.capacity // processes)
        if counter.meter == COST and rate.period and cost > capacity:
            capacity = min(capacity + cost - 1, rate.capacity)
        if rate.algorithm in BUCKETS:
            rate = replace(rate, amount=-(-rate.amount // processes), burst=capacity)
        else:
            rate = replace(rate, amount=capacity)
        return replace(counter, rate=rate)

    return Budget(map(shrink, budget.counters))


class Debts:
    """What an outage served, less what it refunded, that daily and monthly quotas have not seen."""

    def __init__(self) -> None:
        self._owed: dict[tuple[Counter, str, int], int] = {}
        self._lock = threading.Lock()

    def add(self, budget: Budget, subjects: Subjects, cost: int, times: int) -> None:
        for counter in budget.quotas.counters:
            units = {COST: cost, "requests": 1}.get(counter.meter, 0) * times
            when = int(clock.now() // _QUARTER_HOUR * _QUARTER_HOUR)
            self.owe(counter, subjects[counter.per], when, units)

    def owe(self, counter: Counter, subject: str, when: int, units: int) -> None:
        key = (counter, subject, when)
        with self._lock:
            if units and (key in self._owed or len(self._owed) < MAX_DEBTS):
                self._owed[key] = self._owed.get(key, 0) + units

    def take(self) -> Iterator[tuple[Counter, str, int, int]]:
        with self._lock:
            owed, self._owed = self._owed, {}
        return ((*key, units) for key, units in owed.items() if units)
