"""The answer to "may this call go ahead?"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ratelimits.engine.counters import COST, Counter

Kept = Sequence[tuple[Counter, int]]  # a quota, and the units of a refund that it did not find


class Reading(NamedTuple):
    """One counter's state. `used` exceeds the capacity when the client is in debt."""

    counter: Counter
    used: int
    reset_after: float

    @property
    def remaining(self) -> int:
        return max(self.counter.rate.capacity - self.used, 0)

    @property
    def overage(self) -> int:
        past = max(self.used - self.counter.rate.capacity, 0)
        return past if self.counter.overage != 0 else 0


class Split(NamedTuple):
    """How a quota with credits or overage paid for one call. A refund's units are negative."""

    counter: Counter
    from_credits: int
    overage: int
    total_overage: int  # in the quota's window, this call included
    used: int  # of the quota, with that overage

    def undone(self, cost: int) -> "Split":
        used = self.used - (cost - self.from_credits)
        return Split(self.counter, 0, 0, self.total_overage - self.overage, used)


class Refunded(NamedTuple):
    at: float = 0  # by Redis's clock; 0 if it was not all done there
    kept: Kept = ()


@dataclass
class Decision:
    """After the third call in ten seconds at "2/minute", as a sliding log:

    allowed      False
    remaining    0, what is left of the limit closest to running out, or of the one that refused
    retry_after  50.0; None when allowed, and when the cost can never fit
    reset_after  55.0, until that limit is whole again
    counter      that limit; None when no limit applied, or Redis is down and ON_OUTAGE decided
    degraded     True when Redis could not be asked

    `remaining` includes a quota's credits, and never its overage.
    """

    allowed: bool
    remaining: int = 0
    retry_after: float | None = None
    reset_after: float = 0.0
    counter: Counter | None = None
    at: float = field(default=0.0, repr=False)  # Unix milliseconds, by the clock that decided
    degraded: bool = False
    owed: bool = field(default=False, repr=False)  # charged, and Redis is sure not to have seen it
    delay: float = field(default=0.0, repr=False)  # hold the call this long: its turn is booked
    max_wait: float = field(default=0.0, repr=False)  # refused, but may be held for this long
    frees_after: float = field(default=0.0, repr=False)  # as FREES in protocol.py
    withheld: int = field(default=0, repr=False)  # of `counter`, as WITHHELD in protocol.py
    shadowed: Sequence[Counter] = field(default=(), repr=False)  # these would have refused
    readings: Sequence[Reading] = field(default=(), repr=False)  # every counter, after a peek
    splits: Sequence[Split] = field(default=(), repr=False)  # each quota with credits or overage
    credits: Sequence[Reading] = field(default=(), repr=False)  # and each of their credits
    kept: Kept = field(default=(), repr=False)
    raised: int = field(default=0, repr=False)  # the units that a restore has added
    granted: int = field(default=1, repr=False)  # how many calls a lease paid for
    horizon: float = field(default=0.0, repr=False)  # and for how long they may be spent
    parts: "Mapping[int, Decision] | None" = field(default=None, repr=False)  # Cluster: by subject

    def __bool__(self) -> bool:
        return self.allowed

    @property
    def from_credits(self) -> int:
        """The units of this call that credits paid for."""
        return max((split.from_credits for split in self.splits), key=abs, default=0)

    @property
    def overage(self) -> int:
        """The units of this call that were past a quota, and that no credit paid for."""
        return max((split.overage for split in self.splits), key=abs, default=0)

    def overage_by_meter(self) -> dict[str, int]:
        """So far in its window, of each meter's quota that is furthest past its amount."""
        over = (s for s in self.splits if s.total_overage and not s.counter.shadow)
        soft = (s for s in over if s.counter.overage != 0)
        return {
            s.counter.meter: s.total_overage for s in sorted(soft, key=lambda s: s.total_overage)
        }

    def credits_by_meter(self) -> dict[str, int]:
        """What is left, for each meter that has had credits."""
        left: dict[str, int] = {}
        for credit in self._each_credit():
            units = credit.remaining if credit.reset_after else 0  # or else it has expired
            left[credit.counter.meter] = left.get(credit.counter.meter, 0) + units
        return left

    def _each_credit(self) -> list[Reading]:
        return list({credit.counter.id: credit for credit in self.credits}.values())

    def refunded(self, cost: int) -> "Decision":
        """As it stands once the call's cost has been given back."""
        shown, remaining = self.counter, self.remaining
        if shown and shown.takes(COST):
            own = next((split for split in self.splits if split.counter == shown), None)
            remaining += cost - own.overage if own else min(cost, shown.rate.capacity - remaining)
        splits = [s.undone(cost) if s.counter.takes(COST) else s for s in self.splits]
        drawn = max((s.from_credits for s in self.splits if s.counter.takes(COST)), default=0)
        credits = []
        for credit in self._each_credit():  # the sum is what matters, not which of them paid
            live = credit.counter.meter == COST and credit.reset_after
            back = min(drawn, credit.used) if live else 0
            credits.append(credit._replace(used=credit.used - back))
            drawn -= back
        return replace(self, remaining=remaining, splits=splits, credits=credits)

    def calls_left(self, cost: int) -> float:
        """How many more calls of this cost fit the counter. For picking the strictest decision."""
        counter = self.counter
        need = cost if counter and counter.meter == COST else 1
        return self.remaining / need if counter and counter.rate.period and need else float("inf")
