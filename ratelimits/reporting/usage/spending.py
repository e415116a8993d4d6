"""Adding up what each quota was charged, for a batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ratelimits.engine.counters import Counter
from ratelimits.engine.rates import DAY
from ratelimits.reporting.usage.batches import (
    Amounts,
    Charge,
    Claimed,
    Estimate,
    Spent,
    is_recorded,
    kin,
    spent_of,
)


def _followed(counted: Sequence[tuple[Counter, str]]) -> Iterator[tuple[Counter, Spent, str]]:
    """The quotas, and the longest limit of each family that has none."""
    for counter, subject in counted:
        family, period = kin(counter, (c for c, s in counted if s == subject)), counter.rate.period
        longest = all((c.rate.period, c.id) < (period, counter.id) for c in family)
        if counter.is_quota or (counter.carries and longest and period < DAY):
            yield counter, spent_of(counter, family), subject


def _held(estimate: Estimate, turn: int) -> Iterator[Spent]:
    counted, at, units, told, owed, unused, kept, _ = estimate
    for counter, quota, subject in _followed(counted):
        if is_recorded(subject):
            own = (n for c, n in kept if (c.group, c.id) == (counter.group, counter.id))
            end = quota._replace(told=int(told), owed=owed, unused=unused, kept=max(own, default=0))
            end = end._replace(held=True, was_held=units < 0, first=int(at), turn=turn)
            yield end._replace(subjects=[subject], units=[units])


class Turns:
    """Numbers the stretches of charges between which some subject's limits have changed."""

    def __init__(self, first: int) -> None:
        self.current = first
        self._terms: dict[tuple[str, str, int], list[Counter]] = {}  # by subject and family

    def of(self, charge: Charge) -> int:
        terms: dict[tuple[str, str, int], list[Counter]] = defaultdict(list)
        for counter, subject in charge.counted:
            terms[subject, counter.group, counter.family].append(counter)
        if any(self._terms.get(family, own) != own for family, own in terms.items()):
            self.current += 1
        self._terms |= terms
        return self.current


class Spending:
    """Units by quota, minute and subject."""

    def __init__(self) -> None:
        self._amounts: dict[tuple[Spent, float], dict[str, list[tuple[float, int]]]] = {}
        self._first: dict[tuple[Spent, float], float] = {}
        self._held: list[Spent] = []
        self._claims: dict[tuple[str, str, int], int] = defaultdict(int)

    def add(
        self, quota: Spent, at: float, each: Iterable[tuple[str, Amounts]], exact: bool = False
    ) -> None:
        """`at` is the time of the earliest."""
        alike = (quota, at if exact else at // 60_000)
        self._first[alike] = min(self._first.get(alike, at), at)
        by_subject = self._amounts.setdefault(alike, {})
        for subject, amounts in each:
            if is_recorded(subject):
                by_subject.setdefault(subject, []).extend(amounts)

    def add_charge(self, charge: Charge, turn: int) -> None:
        """One that may be paid for keeps its own time, since a reset may fall in its minute."""
        exact = any(counter.serves_past_amount for counter, _ in charge.counted)
        reserved_at, was_held = int(charge.reserved_at), bool(charge.estimate)
        for _, quota, subject in _followed(charge.counted):
            quota = quota._replace(
                owed=charge.owed, turn=turn, reserved_at=reserved_at, was_held=was_held
            )
            for amount in charge.amounts:
                self.add(quota, amount[0], [(subject, [amount])], exact)
        if charge.extra:
            self.add_charge(charge.extra, turn)
        if charge.estimate:
            self._add_estimate(charge.estimate, turn)

    def _add_estimate(self, estimate: Estimate, turn: int) -> None:
        for held in _held(estimate, turn):
            self._claims[held.counter, held.subjects[0], held.first] += estimate.claimed
            if not estimate.only_unclaims:
                self._held.append(held)

    def claims(self) -> list[Claimed]:
        return [Claimed(*hold, units) for hold, units in self._claims.items() if units]

    def spent(self, brief: bool = False) -> list[Spent]:
        """If `brief`, each subject's units all get the time of its last."""
        each = zip(self._amounts.items(), self._first.values(), strict=True)
        return [_filled(q, own, int(at), brief) for ((q, _), own), at in each if own] + self._held


def _filled(quota: Spent, amounts: Mapping[str, Amounts], first: int, brief: bool) -> Spent:
    totals, times = [], []
    for own in amounts.values():
        totals.append(total := sum([units for _, units in own]))
        if brief:
            own = [(max(own)[0], total)]
        times.append([value for at, units in own for value in (int(at) - first, units)])
    return quota._replace(subjects=list(amounts), units=totals, first=first, times=times)
