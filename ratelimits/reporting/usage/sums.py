"""Adding events up into a batch. This runs in every web process, so each step is kept cheap."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.reporting.usage.batches import (
    SERVED,
    Amounts,
    Charge,
    Contents,
    Event,
    Metered,
    Once,
    Spent,
    Tally,
    spent_of,
)
from ratelimits.reporting.usage.spending import Spending, Turns
from ratelimits.subjects import OTHERS, Kind, is_one_of

MAX_ADDRESSES = 200  # in one batch
_is_address = is_one_of(Kind.ADDRESS)


def crowded_out(scores: Mapping[str, tuple[int, int]], room: int) -> set[str]:
    """The addresses past the first `room` by (refused, allowed). Of equals, the earlier stays."""
    return set(sorted(scores, key=scores.__getitem__, reverse=True)[room:])


class _Group:
    __slots__ = ("charged", "counter", "errors", "first", "last", "rows", "seconds")

    def __init__(self, limits: EffectiveLimits | None, counter: Counter | None, at: float) -> None:
        self.counter = counter
        self.rows: dict[tuple[str, int], list[int]] = {}  # subject and key -> count and units
        self.errors, self.seconds, self.first, self.last = 0, 0.0, at, at
        # The subjects that paid -> each call's time and units. Kept only where there is a quota.
        self.charged: dict[tuple[str, ...], list[tuple[float, int]]] | None = None
        if limits and limits.budget.quotas.counters:
            self.charged = {}


class Sums:
    def __init__(self, first_turn: int = 0) -> None:
        self._first_turn, self.turns = first_turn, Turns(first_turn)
        # By minute, endpoint, limits, outcome and the counter's id(), since hashing one is slow.
        self._groups: dict[tuple[float, str, EffectiveLimits | None, str, int], _Group] = {}
        self._names: dict[str, Any] = {}
        self._spending = Spending()
        self._metered: dict[tuple[int, str, str, str, str], int] = defaultdict(int)
        self._once: list[Once] = []

    def add(self, events: Iterable[Event]) -> None:
        groups = self._groups
        for at, caller, endpoint, limits, payers, outcome, counter, units, error, took, _ in events:
            alike = (at // 60_000.0, endpoint, limits, outcome, id(counter) if counter else 0)
            group = groups.get(alike)
            if group is None:
                group = groups[alike] = _Group(limits, counter, at)
            key = caller.key
            who = (caller.subject, key.id if key else 0)
            row = group.rows.get(who)
            if row is None:
                group.rows[who] = [1, units]
                if caller.tenant:
                    self._names[caller.subject] = caller.tenant.name
            else:
                row[0] += 1
                row[1] += units
            if at > group.last:
                group.last = at
            elif at < group.first:
                group.first = at
            group.seconds += took
            if error:
                group.errors += 1
            if group.charged is not None and payers:
                group.charged.setdefault(payers, []).append((at, units))

    def add_charges(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            turn = self.turns.of(charge)
            if charge.key:
                alone = Spending()
                alone.add_charge(charge, turn)
                self._once.append(
                    Once(charge.key, charge.in_redis, alone.spent(), _metered(charge))
                )
            else:
                self._spending.add_charge(charge, turn)
                for metered in _metered(charge):
                    self._metered[metered[:5]] += metered.units

    def contents(self, brief: bool = False) -> Contents:
        """If `brief`, without the time of each call."""
        self._fold_addresses()
        tallies, refused = [], []
        for (_, endpoint, limits, outcome, _), group in self._groups.items():
            plan = limits.plan.slug if limits and limits.plan else ""
            limit, limit_id = "", 0
            if limits and group.counter:
                limit, limit_id = limits.label(group.counter), group.counter.limit_id or 0
            subjects, key_ids = zip(*group.rows, strict=True)
            counts, units = zip(*group.rows.values(), strict=True)
            facts = (plan, endpoint, outcome, limit, limit_id, group.errors, group.seconds)
            tallies.append(Tally(int(group.last // 1000), *facts, subjects, key_ids, counts, units))
            if limits and group.charged:
                for counter, quota in _quotas(limits):
                    each = _paid(counter, group.charged)
                    self._spending.add(quota._replace(turn=self._first_turn), group.first, each)
            if group.counter and group.counter.credits:
                refused += _credits_to_check(group.counter, subjects, int(group.last))
        return Contents(
            tallies,
            [*self._spending.spent(brief), *refused],
            {subject: str(name) for subject, name in self._names.items() if name},
            [Metered(*alike, units) for alike, units in self._metered.items()],
            self._once,
            self._spending.claims(),
        )

    def _fold_addresses(self) -> None:
        scores: dict[str, tuple[int, int]] = {}
        for (_, _, _, outcome, _), group in self._groups.items():
            for (subject, _), row in group.rows.items():
                if _is_address(subject):
                    refused, allowed = scores.get(subject, (0, 0))
                    scores[subject] = (
                        (refused, allowed + row[0])
                        if outcome in SERVED
                        else (refused + row[0], allowed)
                    )
        if len(scores) <= MAX_ADDRESSES:
            return
        out = crowded_out(scores, MAX_ADDRESSES)
        for group in self._groups.values():
            if folded := [group.rows.pop(who) for who in list(group.rows) if who[0] in out]:
                group.rows[OTHERS, 0] = list(map(sum, zip(*folded, strict=True)))


def _paid(
    quota: Counter, calls: Mapping[tuple[str, ...], Amounts]
) -> Iterator[tuple[str, Amounts]]:
    for payers, costs in calls.items():
        yield payers[quota.per], [(at, 1) for at, _ in costs] if quota.meter == REQUESTS else costs


def _credits_to_check(quota: Counter, refused: Iterable[str], at: int) -> list[Spent]:
    """Redis may have drawn on them for a call that no process will report."""
    accounts = list(set(filter(Kind.ACCOUNT.holds, refused)))
    each = (spent_of(credit, ()) for credit in quota.credit_counters)
    return [x._replace(subjects=accounts, units=[0] * len(accounts), first=at) for x in each]


def _metered(charge: Charge) -> list[Metered]:
    if charge.usage is None:
        return []
    amounts = [*charge.amounts, *(charge.extra.amounts if charge.extra else ())]
    return [Metered(int(at // 60_000) * 60, *charge.usage, units) for at, units in amounts]


@functools.lru_cache(maxsize=1024)
def _quotas(limits: EffectiveLimits) -> list[tuple[Counter, Spent]]:
    """The quotas that a call itself is charged to."""
    counters = [c for c in limits.budget.quotas.counters if c.takes(COST) or c.takes(REQUESTS)]
    plan = limits.plan.slug if limits.plan else ""
    return [(c, spent_of(c, counters, plan, limits.label(c))) for c in counters]
