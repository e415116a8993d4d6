"""Adding events up into a batch. This runs in every web process, so each step is kept cheap."""

import functools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.engine.rates import DAY
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.subjects import OTHERS, Kind, is_one_of

ALLOWED, HUNG_UP, SHADOW, OVERLOADED = "", "hung_up", "shadow", "overloaded"
SERVED = (ALLOWED, HUNG_UP)  # the work ran, and is charged
MAX_ADDRESSES = 200  # in one batch
T = TypeVar("T")
Amounts = Sequence[tuple[float, int]]  # when, in Unix milliseconds, and how many

# Whether SQL keeps a subject's quotas. It keeps no kind of subject that a client can make up.
is_recorded = is_one_of(Kind.ACCOUNT, Kind.USER, Kind.KEY, Kind.TENANT, Kind.EVERYONE)
_is_address = is_one_of(Kind.ADDRESS)


def kin(counter: Counter, among: Iterable[Counter]) -> list[Counter]:
    """The others that count the same traffic, and so can take over from it."""
    family = (c for c in among if (c.group, c.family) == (counter.group, counter.family))
    return [c for c in family if c.id != counter.id]


class Event(NamedTuple):
    """What became of one call. A SHADOW event comes beside its call's own."""

    at: float  # Unix milliseconds
    caller: Caller
    endpoint: str  # its label
    limits: EffectiveLimits | None
    subjects: tuple[str, ...]  # that the limits were charged to; empty if they were not
    outcome: str  # ALLOWED, HUNG_UP, SHADOW or a refusal's code
    counter: Counter | None = None  # the one that refused
    units: int = 0  # of cost, as charged
    failed: bool = False  # the answer was a 5xx
    seconds: float = 0.0  # taken to answer
    deciding: float = 0.0  # seconds taken to decide


class Estimate(NamedTuple):
    """A reservation that is made or, with negative units, ended."""

    counted: Sequence[tuple[Counter, str]]  # as in Charge
    at: float  # when it was made, in Unix milliseconds
    units: int
    told: float = 0  # when Redis was told of this, or 0 if it may not have been
    owed: bool = False  # as in Decision


class Charge(NamedTuple):
    """Units that were charged outside a call's own decision. They are final: none comes back."""

    counted: Sequence[tuple[Counter, str]]  # each counter that took them, with its subject
    amounts: Amounts
    usage: tuple[str, str, str, str] | None = None  # for history: subject, plan, meter and label
    key: str = ""  # of all the charges with one key, one counts
    in_redis: bool = True  # False if Redis knew the key, and so was not charged
    owed: bool = False  # as in Decision
    estimate: Estimate | None = None
    extra: "Charge | None" = None  # what the estimate did not cover. It counts if this one does.


class Tally(NamedTuple):
    """Requests of one minute that differ only in who sent them. The lists run in parallel."""

    last: int  # the Unix time of the latest
    plan: str
    endpoint: str
    outcome: str
    limit: str
    limit_id: int
    errors: int
    seconds: float
    subjects: Sequence[str]
    key_ids: Sequence[int]
    counts: Sequence[int]
    units: Sequence[int]


class Spent(NamedTuple):
    """Units that one quota was charged within a minute. The lists run in parallel.

    A Charge to shorter limits has one too, for any quota that it has replaced.
    """

    plan: str  # may be empty, as may the limit
    limit: str
    counter: str  # dumped, as JSON
    subjects: Sequence[str]
    units: Sequence[int] = ()  # a batch from before the ledger has none
    first: int = 0  # the Unix millisecond of the earliest
    beside: Sequence[int] = ()  # the ids of the other quotas of its family that were charged too
    owed: bool = False  # as in Decision
    held: bool = False  # it is one subject's Estimate
    told: int = 0  # as in Estimate


class Metered(NamedTuple):
    """Units that the site's code charged within a minute."""

    minute: int  # Unix time
    subject: str
    plan: str
    meter: str
    label: str
    units: int


class Once(NamedTuple):
    """A charge that history takes only if it has no receipt for the key."""

    key: str
    in_redis: bool
    spent: Sequence[Spent]
    metered: Sequence[Metered]


class Contents(NamedTuple):
    tallies: Sequence[Tally]
    spent: Sequence[Spent]
    names: dict[str, str]  # of tenants, by subject
    metered: Sequence[Metered] = ()
    once: Sequence[Once] = ()

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self, separators=(",", ":")).encode(), 1)

    @classmethod
    def unpack(cls, body: bytes) -> "Contents":
        """Raises ValueError."""
        try:
            plain = cls(*json.loads(zlib.decompress(body)))
            return cls(
                _each(Tally, plain.tallies),
                _each(Spent, plain.spent),
                dict(plain.names),
                _each(Metered, plain.metered),
                [
                    Once(key, in_redis, _each(Spent, spent), _each(Metered, metered))
                    for key, in_redis, spent, metered in plain.once
                ],
            )
        except (zlib.error, TypeError) as error:
            raise ValueError(error) from None


def _each(kind: Callable[..., T], rows: Iterable[Sequence[Any]]) -> list[T]:
    return [kind(*row) for row in rows]


def crowded_out(scores: Mapping[str, tuple[int, int]], room: int) -> set[str]:
    """The addresses past the first `room` by (refused, allowed). Of equals, the earlier stays."""
    return set(sorted(scores, key=scores.__getitem__, reverse=True)[room:])


class _Group:
    __slots__ = ("charged", "counter", "errors", "first", "last", "rows", "seconds")

    def __init__(self, limits: EffectiveLimits | None, counter: Counter | None, at: float) -> None:
        self.counter = counter
        self.rows: dict[tuple[str, int], list[int]] = {}  # subject and key -> count and units
        self.errors, self.seconds, self.first, self.last = 0, 0.0, at, at
        # The subjects that paid -> count and units. Kept only where there is a quota.
        self.charged: dict[tuple[str, ...], list[int]] | None = None
        if limits and limits.budget.quotas.counters:
            self.charged = {}


def spent_of(counter: Counter, among: Iterable[Counter], plan: str = "", limit: str = "") -> Spent:
    """With no subjects yet. `among` are the counters that are charged with it."""
    beside = tuple(c.id for c in kin(counter, among) if c.is_quota)
    return Spent(plan, limit, _dumped(counter), (), beside=beside)


def _followed(counted: Sequence[tuple[Counter, str]]) -> Iterator[tuple[Spent, str]]:
    """The quotas, and the longest limit of each family that has none."""
    for counter, subject in counted:
        family, period = kin(counter, (c for c, s in counted if s == subject)), counter.rate.period
        longest = all((c.rate.period, c.id) < (period, counter.id) for c in family)
        if counter.is_quota or (counter.carries and longest and period < DAY):
            yield spent_of(counter, family), subject


class _Spending:
    """Units by quota, minute and subject."""

    def __init__(self) -> None:
        self._units: dict[tuple[Spent, float], dict[str, int]] = defaultdict(dict)
        self._first: dict[tuple[Spent, float], float] = {}
        self._held: list[Spent] = []

    def add(
        self, quota: Spent, at: float, each: Iterable[tuple[str, int]], exact: bool = False
    ) -> None:
        alike = (quota, at if exact else at // 60_000)
        self._first[alike] = min(self._first.get(alike, at), at)
        totals = self._units[alike]
        for subject, units in each:
            if is_recorded(subject):
                totals[subject] = totals.get(subject, 0) + units

    def add_charge(self, charge: Charge) -> None:
        """One that may be paid for keeps its own time, since a reset may fall in its minute."""
        exact = any(counter.serves_past_amount for counter, _ in charge.counted)
        for quota, subject in _followed(charge.counted):
            for at, units in charge.amounts:
                self.add(quota._replace(owed=charge.owed), at, [(subject, units)], exact)
        if charge.extra:
            self.add_charge(charge.extra)
        if charge.estimate:
            counted, at, units, told, owed = charge.estimate
            self._held += [
                _filled(quota, {subject: units}, at)._replace(owed=owed, held=True, told=int(told))
                for quota, subject in _followed(counted)
                if is_recorded(subject)
            ]

    def spent(self) -> list[Spent]:
        each = zip(self._units.items(), self._first.values(), strict=True)
        return [_filled(q, totals, at) for ((q, _), totals), at in each if totals] + self._held


def _filled(quota: Spent, units: Mapping[str, int], first: float) -> Spent:
    return quota._replace(subjects=list(units), units=list(units.values()), first=int(first))


class Sums:
    def __init__(self) -> None:
        # By minute, endpoint, limits, outcome and the counter's id(), since hashing one is slow.
        self._groups: dict[tuple[float, str, EffectiveLimits | None, str, int], _Group] = {}
        self._names: dict[str, Any] = {}
        self._spending = _Spending()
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
                row = group.charged.get(payers)
                if row is None:
                    group.charged[payers] = [1, units]
                else:
                    row[0] += 1
                    row[1] += units

    def add_charges(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            if charge.key:
                alone = _Spending()
                alone.add_charge(charge)
                self._once.append(
                    Once(charge.key, charge.in_redis, alone.spent(), _metered(charge))
                )
            else:
                self._spending.add_charge(charge)
                for metered in _metered(charge):
                    self._metered[metered[:5]] += metered.units

    def contents(self) -> Contents:
        self._fold_addresses()
        tallies = []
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
                    total = 0 if counter.meter == REQUESTS else 1
                    each = ((who[counter.per], row[total]) for who, row in group.charged.items())
                    self._spending.add(quota, group.first, each)
        return Contents(
            tallies,
            self._spending.spent(),
            {subject: str(name) for subject, name in self._names.items() if name},
            [Metered(*alike, units) for alike, units in self._metered.items()],
            self._once,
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


@functools.lru_cache(maxsize=1024)
def _dumped(counter: Counter) -> str:
    return json.dumps(counter.dump())
