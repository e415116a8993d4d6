"""Each process keeps to its share of a limit, or of what was left of a quota."""

import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from ratelimits.engine import clock
from ratelimits.engine.backends.local import Local
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, Counter
from ratelimits.engine.decision import Decision
from ratelimits.engine.outage.estimates import Estimates
from ratelimits.engine.outage.record import Counted, Family, Record, Recorded, family_of
from ratelimits.engine.protocol import CHARGE, PEEK, Call, Restore
from ratelimits.engine.rates import BUCKETS, Algorithm
from ratelimits.engine.refusals import Refusals
from ratelimits.engine.scripts import SCRIPT

MAX_ANSWERS = 20_000
MAX_SHARES = 50_000
_REREAD_EVERY = 1.0
_OVER_AFTER = 10.0  # seconds of Redis working; a shorter spell is part of the same outage


@functools.lru_cache(maxsize=1024)
def share(budget: Budget, processes: int, cost: int) -> Budget:
    """This process's part of each limit, rounded up.

    A call that costs more than the share, but fits the whole limit, passes while any of the
    share is left.
    """

    def shrink(counter: Counter) -> Counter:
        rate = counter.rate

        def part(whole: int) -> int:
            mine = -(-whole // processes)
            too_small = counter.meter == COST and rate.period and cost > mine
            return min(mine + cost - 1, whole) if too_small else mine

        capacity = part(rate.capacity)
        if rate.algorithm in BUCKETS:
            rate = replace(rate, amount=-(-rate.amount // processes), burst=capacity)
        else:
            rate = replace(rate, amount=capacity)
        credits = tuple(credit._replace(units=part(credit.units)) for credit in counter.credits)
        overage = counter.overage and part(counter.overage)
        return replace(counter, rate=rate, credits=credits, overage=overage)

    return Budget(map(shrink, budget.counters))


def _part_left(quota: Counter, used: int, processes: int) -> int:
    """Of its amount, rounded up. Below zero, it leaves the share its part of any overage."""
    left, overage = quota.rate.capacity - used, quota.overage or 0
    if left >= 0:
        return -(-left // processes)
    return -(-(left + overage) // processes) + -overage // processes


def _terms(quota: Counter) -> tuple[object, ...]:
    return quota.rate, quota.overage, quota.calendar


class Shares:
    """Starts each local count of a quota at this process's part of what was already spent."""

    record: ClassVar[Record] = Record()  # apps.py sets it once, as the engine knows no ORM

    def __init__(self, local: Local, prefix: str, refusals: Refusals) -> None:
        self.processes = 0  # by the record, for a process that Redis has never told
        self._local, self._prefix, self._refusals = local, prefix, refusals
        self._answers: dict[str, Decision] = {}  # Redis's last about a quota, by subject
        self._open: dict[Family, dict[int, Counted]] = {}  # by family, and then id
        self._current: set[Family] = set()  # the families read since Redis last worked
        self._estimates: dict[tuple[Family, int], Estimates] = {}  # of open shares
        self._lock = threading.Lock()
        self._needed_at = self._read_at = 0.0

    def note(self, subject: str, answer: Decision) -> None:
        if len(self._answers) >= MAX_ANSWERS:
            self._answers = {}
        self._answers[subject] = answer

    def forget(self, subject: str) -> None:
        self._answers.pop(subject, None)

    def note_refund(self, budget: Budget, subjects: Subjects) -> None:
        """Redis has missed it, so what it last said of these quotas is too much."""
        for quota in budget.quotas.counters:
            answer = self._answers.get(subjects[quota.per])
            if answer is not None and answer.counter and answer.counter.id == quota.id:
                self.forget(subjects[quota.per])

    def note_estimate(self, budget: Budget, subjects: Subjects, at: float, units: int) -> None:
        for counter in budget.quotas.counters:
            estimates = self._estimates.get(
                (family_of((counter, subjects[counter.per])), counter.id)
            )
            if estimates is not None:
                estimates.add(at, units)

    def unopened(self, budget: Budget, subjects: Subjects) -> list[Counted]:
        """Whole families, of which at least one quota is new here or has been edited."""
        self._needed_at = time.monotonic()
        counters = (c for quota in budget.quotas.counters for c in (quota, *quota.credit_counters))
        counted = ((counter, subjects[counter.per]) for counter in counters)
        quotas = [(c, who) for c, who in counted if who in self._answers or self.record.holds(who)]
        families = {family_of(quota) for quota in quotas if not self._is_open(*quota)}
        return [quota for quota in quotas if family_of(quota) in families]

    def _is_open(self, counter: Counter, subject: str) -> bool:
        family = family_of((counter, subject))
        known, _ = self._open.get(family, {}).get(counter.id, (None, ""))
        return known is not None and _terms(known) == _terms(counter) and family in self._current

    def open(self, quotas: Sequence[Counted], processes: int | None) -> None:
        """It may block. `processes` is None if Redis has never said."""
        if processes is None:
            processes = self.processes = self.processes or self.record.processes()
        records = self.record.read(quotas)
        with self._lock:
            if len(self._open) >= MAX_SHARES:
                self._close_all()
            families: dict[Family, dict[int, Counted]] = {}
            for (counter, subject), recorded in zip(quotas, records, strict=True):
                family = family_of((counter, subject))
                families.setdefault(family, {})[counter.id] = counter, subject
                if not self._is_open(counter, subject):
                    answered = self._answered(counter, subject, recorded.begins)
                    used = max(recorded.used_of(counter.rate.capacity), answered)
                    if recorded.known:
                        self._refusals.revise(counter, subject, counter.rate.capacity - used)
                    left = _part_left(counter, used, processes)
                    # One that replaces a quota of this outage takes over what that served here.
                    # The record knows better, if Redis has worked meanwhile.
                    is_stale = recorded.known and family not in self._current
                    afresh = family not in self._open or is_stale
                    held = self._leave((counter, subject), recorded, processes, left, afresh)
                    self._estimates[family, counter.id] = Estimates(recorded, held)
            self._open |= families  # and so `tick` leaves the replaced ones alone
            self._current.update(families)

    def _close_all(self) -> None:
        self._open, self._current, self._estimates = {}, set(), {}

    def _answered(self, counter: Counter, subject: str, since: float) -> int:
        """What Redis last said was used, if all of that still counts."""
        answer = self._answers.get(subject)
        if answer is None or answer.counter is None:
            return 0
        place, shown = (counter.group, counter.id), answer.counter
        for credit in answer.credits:
            if (credit.counter.group, credit.counter.id) == place:
                return credit.used
        if (
            (shown.group, shown.id) == place
            and shown.rate.algorithm is Algorithm.FIXED_WINDOW
            and since < answer.at > (clock.now() - answer.reset_after) * 1000
        ):
            splits = (split.used for split in answer.splits if split.counter is shown)
            return next(splits, shown.rate.capacity - answer.remaining)
        return 0

    def tick(self, down: bool, processes: int) -> None:
        """No share outlasts the whole quota, which other processes are spending too."""
        now = time.monotonic()
        if not down:
            self._current = set()
            if now - self._needed_at > _OVER_AFTER:
                self._close_all()
        elif self._open and now - self._read_at >= _REREAD_EVERY:
            self._read_at = now
            self._reread(processes)

    def _reread(self, processes: int) -> None:
        quotas = [quota for family in list(self._open.values()) for quota in family.values()]
        estimates = {q: e for q in quotas if (e := self._estimates.get((family_of(q), q[0].id)))}
        # Before the record, so that it has all that these do.
        held = {q: self._run(q, processes, Call(PEEK, 0)).readings[0].used for q in estimates}
        for quota, recorded in zip(quotas, self.record.read(quotas), strict=True):
            if quota in estimates and recorded.known:
                for at, units in estimates[quota].settled(recorded, held[quota]):
                    self._run(quota, processes, Call(CHARGE, units, -1, at))
            capacity, overage = quota[0].rate.capacity, quota[0].overage
            if recorded.spent and overage is not None:
                others = overage * (processes - 1) // processes
                left = capacity + others - recorded.used_of(capacity)
                self._leave(quota, recorded, processes, left)

    def _leave(
        self, quota: Counted, recorded: Recorded, processes: int, left: int, afresh: bool = False
    ) -> int:
        """Raise the local count until at most `left` of the share remains, overage aside.

        Returns that count.
        """
        counter, subject = quota
        if afresh:  # it leaves the rest of its family alone, which may still be in force
            quota = counter.apart(), subject
        else:  # a charge takes over from the quotas that it replaces; a restore does not
            self._run(quota, processes, Call(CHARGE, 0))
        capacity = _alone(counter, processes).counters[0].rate.capacity
        held = recorded.scaled(capacity, capacity - left)._replace(afresh=afresh)
        return self._run(quota, processes, held).readings[0].used

    def _run(self, quota: Counted, processes: int, call: Call | Restore) -> Decision:
        counter, subject = quota
        mine = _alone(counter, processes)
        keys, spec = mine.keys(self._prefix, (subject,)), mine.spec(clock.now())
        return mine.read(self._local.script(SCRIPT, keys, spec, call.pack()), PEEK)


def _alone(quota: Counter, processes: int) -> Budget:
    return share(Budget.alone(replace(quota, credits=())), processes, 1)
