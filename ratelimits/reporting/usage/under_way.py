"""The calls that quotas have paid for, and that have yet to end.

A call is tallied at its end. One that is slow is held in SQL meanwhile, as a reservation is, so
that a restore counts it and its credits do not look unspent.
"""

from collections.abc import Collection, Iterator
from time import monotonic
from typing import NamedTuple
from weakref import ref

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.outage.record import Counted
from ratelimits.engine.store import store
from ratelimits.reporting.usage.batches import Charge, Estimate

SLOW_AFTER = 1.0  # seconds

_Call = tuple[float, Budget, Subjects, int, Decision]  # when it began, and what `begin` was given


class UnderWay:
    """Requests begin and end calls, while one other thread asks for `changes`."""

    def __init__(self) -> None:
        self._new: dict[ref[object], _Call] = {}
        self._held: dict[ref[object], _Call] = {}

    def begin(
        self, owner: object, budget: Budget, subjects: Subjects, cost: int, paid: Decision
    ) -> None:
        """It lasts until `end`, or for as long as `owner` exists."""
        self._new[ref(owner)] = monotonic(), budget, subjects, cost, paid

    def is_held(self, owner: object) -> bool:
        return ref(owner) in self._held

    def end(self, owner: object) -> bool:
        """Whether SQL holds it. If so, the caller must tally the end of that."""
        key = ref(owner)
        return self._new.pop(key, None) is None and self._held.pop(key, None) is not None

    def changes(self) -> list[Charge]:
        """A hold for each call that has become slow, and an end for each that was dropped."""
        slow_if_before, changed = monotonic() - SLOW_AFTER, list[Estimate]()
        for key, call in self._new.copy().items():
            if call[0] <= slow_if_before and self._hold(key, call):
                changed += _estimates(call)
        for key in self._held.copy():
            if key() is None and (dropped := self._held.pop(key, None)):
                changed += (held.end(0, _no_refund()) for held in _estimates(dropped))
        return [Charge([], [], estimate=estimate) for estimate in changed]

    def _hold(self, key: ref[object], call: _Call) -> bool:
        """False if it has just ended. In this order, `end` needs no lock."""
        self._held[key] = call
        if has_ended := self._new.pop(key, None) is None:
            self._held.pop(key, None)
        return not has_ended


class Ending(NamedTuple):
    was_held: bool  # as `UnderWay.end` said
    waived: Collection[str]  # the meters whose units were given back
    back: Refunded


def final_charges(
    budget: Budget, subjects: Subjects, cost: int, paid: Decision, ending: Ending
) -> Iterator[Charge]:
    """What a call has paid in the end, for when its Event cannot say all of that."""
    owed = is_still_owed(paid) if ending.was_held else paid.owed
    for meter, counted, units in by_meter(budget, subjects, cost):
        unused, back = (units, ending.back) if meter in ending.waived else (0, _no_refund())
        held, ended = Estimate.begin([q for q in counted if q[0].is_quota], paid, units), None
        if ending.was_held and units:
            ended = held.end(unused, back, owed)
        elif unused and paid.credits and back.at:  # its draw on them would look like a surplus
            ended = held._replace(units=0, claimed=0).end(unused, back)
        yield Charge(counted, [(paid.at, units - unused)], owed=owed, estimate=ended)


def is_still_owed(paid: Decision) -> bool:
    """Whether Redis lacks a hold from an outage. Once it is back, SQL gives it those."""
    return paid.owed and store().is_down


def _no_refund() -> Refunded:
    return Refunded(clock.now() * 1000)


def _estimates(call: _Call) -> Iterator[Estimate]:
    _, budget, subjects, cost, paid = call
    for _, counted, units in by_meter(budget.quotas, subjects, cost):
        if units:
            yield Estimate.begin(counted, paid, units)


def by_meter(
    budget: Budget, subjects: Subjects, cost: int
) -> Iterator[tuple[str, list[Counted], int]]:
    """The counters that a call is charged to, with its units."""
    for meter, units in ((COST, cost), (REQUESTS, 1)):
        if counted := [(c, subjects[c.per]) for c in budget.counters if c.takes(meter)]:
            yield meter, counted, units
