"""The calls that quotas have paid for, and that have yet to end.

A call is tallied at its end. One that is slow is held in SQL meanwhile, as a reservation is, so
that a restore counts it and its credits do not look unspent.
"""

from collections.abc import Collection, Iterator
from time import monotonic
from typing import NamedTuple
from weakref import ref

from ratelimits.engine import clock
from ratelimits.engine.budget import Subjects
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.outage.record import Counted
from ratelimits.engine.store import store
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.reporting.usage.batches import Charge, Estimate

SLOW_AFTER = 1.0  # seconds

_Fields = tuple[Caller, EffectiveLimits, Subjects, int, Decision]  # of a PaidCall, but quicker


class PaidCall(NamedTuple):
    caller: Caller
    limits: EffectiveLimits
    subjects: Subjects
    cost: int
    paid: Decision

    def by_meter(self) -> Iterator[tuple[str, list[Counted], int]]:
        """The counters that it is charged to, with its units."""
        counters, subjects = self.limits.budget.counters, self.subjects
        for meter, units in ((COST, self.cost), (REQUESTS, 1)):
            if counted := [(c, subjects[c.per]) for c in counters if c.takes(meter)]:
                yield meter, counted, units

    def holds(self) -> dict[str, Estimate]:
        """By meter. Short limits are among them, for any quota that they have replaced."""
        return {
            meter: Estimate.begin(holders, self.paid, units)
            for meter, counted, units in self.by_meter()
            if units and (holders := [(c, who) for c, who in counted if c.is_quota or c.carries])
        }

    def final_charges(
        self, was_held: bool, waived: Collection[str], back: Refunded
    ) -> Iterator[Charge]:
        """For when its Event cannot say it all. `back` is the refund of the `waived` meters."""
        paid, holds = self.paid, self.holds()
        owed = is_still_owed(paid) if was_held else paid.owed
        for meter, counted, units in self.by_meter():
            held, ended, unused = holds.get(meter), None, units if meter in waived else 0
            if held and was_held:
                ended = held.end(unused, back if unused else _nothing_to_refund(), owed)
            elif held and unused and paid.credits and back.at:  # or its draw would seem a surplus
                ended = held.refund_alone(back)
            yield Charge(counted, [(paid.at, units - unused)], owed=owed, estimate=ended)


class SlowCalls:
    """Requests begin and end calls, while one other thread asks for `changes`."""

    def __init__(self) -> None:
        self._new: dict[ref[object], tuple[float, _Fields]] = {}  # each with when it began
        self._held: dict[ref[object], PaidCall] = {}

    def begin(self, owner: object, call: _Fields) -> None:
        """It lasts until `end`, or for as long as `owner` exists."""
        self._new[ref(owner)] = monotonic(), call

    def is_held(self, owner: object) -> bool:
        return ref(owner) in self._held

    def end(self, owner: object) -> bool:
        """Whether SQL holds it. If so, the caller must tally its `final_charges`."""
        key = ref(owner)
        return self._new.pop(key, None) is None and self._held.pop(key, None) is not None

    def changes(self) -> list[Charge]:
        """The holds of each call that has become slow, and the charges of each that was dropped."""
        slow_if_before, charges = monotonic() - SLOW_AFTER, list[Charge]()
        for key, (began, fields) in self._new.copy().items():
            if began <= slow_if_before and self._hold(key, call := PaidCall(*fields)):
                charges += (Charge([], [], estimate=held) for held in call.holds().values())
        for key in self._held.copy():
            if key() is None:
                charges += _as_served(self._held.pop(key))
        return charges

    def _hold(self, key: ref[object], call: PaidCall) -> bool:
        """False if it has just ended. In this order, `end` needs no lock."""
        self._held[key] = call
        if has_ended := self._new.pop(key, None) is None:
            self._held.pop(key, None)
        return not has_ended


def is_still_owed(paid: Decision) -> bool:
    """Whether Redis lacks a hold from an outage. Once it is back, SQL gives it those."""
    server = store().server
    return bool(paid.owed and server and server.down_since and server.back_at * 1000 <= paid.at)


def _nothing_to_refund() -> Refunded:
    return Refunded(clock.now() * 1000)


def _as_served(dropped: PaidCall) -> Iterator[Charge]:
    """It was let in, and nobody will say how it ended."""
    plan = dropped.limits.plan.slug if dropped.limits.plan else ""
    for charge in dropped.final_charges(True, (), _nothing_to_refund()):
        yield charge._replace(usage=(dropped.caller.subject, plan, charge.counted[0][0].meter, ""))
