"""What the engine asks of the lasting record of quotas, which the app keeps in SQL."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import Restore

_LONG_AGO = 1  # for units of no known time: no refund is from before it

Counted = tuple[Counter, str]  # with its subject
Family = tuple[str, str, int]  # a subject, a group, and Counter.family


def family_of(quota: Counted) -> Family:
    counter, subject = quota
    return subject, counter.group, counter.family


class Recorded(NamedTuple):
    """Times are Unix milliseconds."""

    charges: Sequence[Sequence[int]] = ()  # that count now, as in Restore
    begins: float = 0  # earlier use no longer counts
    ends: int = 0  # of a fixed window
    share: float = 0  # of the amount, that a short one withholds
    known: bool = False  # the record has this quota, and could be read

    @property
    def spent(self) -> int:
        return sum(units for _, units in self.charges)

    def used_of(self, amount: int) -> int:
        """With what is withheld."""
        return math.ceil(amount * self.share) + self.spent

    def scaled(self, amount: int, used: int) -> Restore:
        """For another amount, of which so much is used. The units are spread as these are."""
        charges = self.charges if self.spent else [(_LONG_AGO, 1)]
        total, sums = max(used - math.ceil(amount * self.share), 0), [0]
        sums += accumulate(units for _, units in charges)
        parts = pairwise(units * total // sums[-1] for units in sums)
        spread = [(at, end - start) for (at, _), (start, end) in zip(charges, parts, strict=True)]
        return Restore(spread, self.ends, self.share)


class Record:
    """The lasting record of quotas. This one holds none; the app puts SQL's in its place."""

    def holds(self, subject: str) -> bool:
        """Whether it raises this subject's quotas, by itself, by what an outage served."""
        return False

    def read(self, quotas: Sequence[Counted]) -> list[Recorded]:
        """It may block. What it cannot find out, it gives as unused."""
        return [Recorded()] * len(quotas)

    def processes(self) -> int:
        """How many were deciding before the outage. It may block."""
        return 1

    def catch_up(self, subjects: Sequence[str]) -> bool:
        """Restore their quotas, if Redis has a loss that is not yet made good. It may block.

        Returns whether there is such a loss.
        """
        return False

    def lowered(self, counter: Counter, subject: str, at: int) -> None:
        """A charge of that time was refunded late, perhaps after the record had allowed for it."""

    def doubt(self, counted: Sequence[Counted]) -> None:
        """Redis may or may not have charged these for a call that it did not answer."""
