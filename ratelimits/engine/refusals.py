"""Refusals remembered in-process, so that a flood costs Redis almost nothing."""

from dataclasses import replace
from typing import NamedTuple

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, Counter
from ratelimits.engine.decision import Decision
from ratelimits.engine.rates import BUCKETS, Rate

REMEMBERED_FOR = 1.0
MAX_SUBJECTS = 20_000
_MAX_EACH = 32
_RECORDED_WITHIN = 2.0  # seconds


class Remembered(NamedTuple):
    when: float
    trusted_until: float  # later, it is used only while Redis is down
    refusal: Decision


class Refusals:
    """Each is for one subject, budget and cost, and never outlasts its `retry_after`."""

    def __init__(self) -> None:
        # By subject, and then by the budget, subjects and cost that were refused.
        self.known: dict[str, dict[tuple[Budget, Subjects, int], Remembered]] = {}
        self.all_stand = False  # while Redis has lost its counts, and SQL cannot restore them

    def remember(self, budget: Budget, subjects: Subjects, cost: int, decision: Decision) -> None:
        """Note a refusal, or an allowed call that spent the last of a budget."""
        counter, now = decision.counter, clock.now()
        if counter is None or not counter.rate.period or decision.max_wait:
            return
        trusted = now + REMEMBERED_FOR
        if decision.allowed and counter.overage != 0:
            return
        if decision.allowed:  # only for use in an outage
            wait = min(decision.reset_after, _until_a_unit_frees(counter.rate, decision))
            decision, trusted = replace(decision, allowed=False, retry_after=wait), now
        subject = subjects[budget.first]
        if len(self.known) >= MAX_SUBJECTS and subject not in self.known:
            self.known = dict(list(self.known.items())[MAX_SUBJECTS // 2 :])
        mine = self.known.setdefault(subject, {})
        if len(mine) >= _MAX_EACH:
            mine.clear()
        mine[budget, subjects, cost] = Remembered(now, trusted, decision)

    def recall(self, budget: Budget, subjects: Subjects, cost: int) -> Decision | None:
        if self.all_stand:
            return self.standing(budget, subjects, cost)
        mine = self.known.get(subjects[budget.first])
        if not mine or not (entry := mine.get((budget, subjects, cost))):
            return None
        now = clock.now()
        return _aged(entry.refusal, now - entry.when) if now < entry.trusted_until else None

    def standing(self, budget: Budget, subjects: Subjects, cost: int) -> Decision | None:
        """Any refusal that would still hold for this call, however old. For outages."""
        mine = self.known.get(subjects[budget.first], {})
        for (_, whose, asked), (when, _, refusal) in list(mine.items()):
            counter = refusal.counter
            if counter is None or counter not in budget.counters:
                continue
            if counter.meter == COST and (cost < asked or cost <= refusal.remaining):
                refusal = _for_less(counter, refusal, cost)
            if (
                refusal.retry_after is not None
                and whose[counter.per] == subjects[counter.per]
                and (aged := _aged(refusal, clock.now() - when)) is not None
            ):
                return aged
        return None

    def revise(self, quota: Counter, subject: str, left: int) -> None:
        """The record leaves so much of this quota, so refusals that left less are out of date."""
        mine, recorded_until = self.known.get(subject, {}), clock.now() - _RECORDED_WITHIN
        for call, (when, _, refusal) in list(mine.items()):
            if refusal.counter == quota and when < recorded_until and refusal.remaining < left:
                mine.pop(call, None)

    def outdate(self, subject: str) -> None:
        """The subject has spent more since, so its refusals understate the wait."""
        now = clock.now()
        entries = list(self.known.pop(subject, {}).items())
        if kept := {
            call: Remembered(when, when, refusal)
            for call, (when, _, refusal) in entries
            if when + (refusal.retry_after or 0) > now
        }:
            self.known[subject] = kept

    def forget(self, subjects: Subjects) -> None:
        for subject in subjects:
            self.known.pop(subject, None)


def _for_less(counter: Counter, refusal: Decision, cost: int) -> Decision:
    """With the wait that is sure for a smaller cost, if any. `remaining` leaves out overage."""
    if refusal.retry_after is None or cost <= refusal.remaining or counter.overage != 0:
        return replace(refusal, retry_after=None)
    wait = min(refusal.retry_after, _until_a_unit_frees(counter.rate, refusal))
    return replace(refusal, retry_after=wait)


def _until_a_unit_frees(rate: Rate, decision: Decision) -> float:
    if rate.algorithm in BUCKETS:  # the rest of it drains after that
        return decision.reset_after - (rate.capacity - 1) * rate.period / (rate.amount or 1)
    return decision.frees_after or decision.reset_after


def _aged(refusal: Decision, age: float) -> Decision | None:
    wait = refusal.retry_after
    if wait is not None:
        wait = round(wait - age, 3)
        if wait <= 0 or age < 0:
            return None
    reset = max(refusal.reset_after - age, 0.0)
    at = refusal.at + age * 1000
    aged = Decision(False, refusal.remaining, wait, reset, refusal.counter, at, refusal.degraded)
    aged.withheld = refusal.withheld
    aged.splits, aged.credits = refusal.splits, refusal.credits
    return aged
