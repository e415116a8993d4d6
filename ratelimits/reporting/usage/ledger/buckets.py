"""The arithmetic of a bucket whose charges are a ledger's entries."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LONGEST = 2**42  # milliseconds, as in token_bucket.lua


class Bucket(NamedTuple):
    amount: int  # an override can cut it to nothing
    period: int  # in milliseconds

    def level(self, entries: Iterable[Sequence[float]], now: float) -> float:
        level, last = 0.0, 0.0
        for at, units in (*entries, (now, 0)):
            drained = max(at - last, 0) * self.amount / self.period
            level, last = max(level - drained, 0) + units, at
        return level

    def at_level(self, level: float, at: int) -> list[list[int]]:
        """Entries that leave it at this level: whole units, spent a little earlier."""
        early = math.ceil(-level % 1 * self.period / (self.amount or 1))
        return [[at - early, math.ceil(level)]] if level else []

    def as_one(self, entries: Iterable[Sequence[float]], at: int) -> list[list[int]]:
        return self.at_level(self.level(entries, at), at)

    def level_then(self, entries: Iterable[Sequence[float]], at: int) -> float:
        """It may have been charged since."""
        return self.level((entry for entry in entries if entry[0] <= at), at)

    def taken(self, entries: Sequence[Sequence[int]], at: int, latest: int) -> int:
        """The room that a charge at this time lacks. What drained until the `latest` is free."""
        later = sum(units for first, units in entries if first > at)
        drained = max(latest - at, 0) * self.amount / self.period
        return max(math.ceil(self.level_then(entries, at) + later - drained), 0)

    def last_empty(self, entries: Sequence[Sequence[int]]) -> int:
        return max(at for n, (at, _) in enumerate(entries) if not self.level(entries[:n], at))

    def lasts(self, entries: Iterable[Sequence[float]], now: float) -> int:
        """Milliseconds until it is empty. A prepaid one stays open for its credits' sake."""
        drains_in = math.ceil(self.level(entries, now) * self.period / (self.amount or 1))
        return min(drains_in if self.amount else max(drains_in, self.period), _LONGEST)
