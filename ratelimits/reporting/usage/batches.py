"""What became of calls and charges, and the batch in which that reaches SQL."""

import functools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Decision, Kept, Refunded
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.subjects import Kind, is_one_of

ALLOWED, HUNG_UP, SHADOW, OVERLOADED = "", "hung_up", "shadow", "overloaded"
SERVED = (ALLOWED, HUNG_UP)  # the work ran, and is charged
T = TypeVar("T")
Amounts = Sequence[tuple[float, int]]  # when, in Unix milliseconds, and how many

# Whether SQL keeps a subject's quotas. It keeps no kind of subject that a client can make up.
is_recorded = is_one_of(Kind.ACCOUNT, Kind.USER, Kind.KEY, Kind.TENANT, Kind.EVERYONE)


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
    """A reservation or a slow call that begins or, with negative units, ends."""

    counted: Sequence[tuple[Counter, str]]  # as in Charge
    at: float  # when it was made, in Unix milliseconds
    units: int
    told: float = 0  # when Redis was told of this, or 0 if it may not have been
    owed: bool = False  # as in Decision
    unused: int = 0  # of an ended one's units
    kept: Kept = ()  # of those
    claimed: int = 0  # the change in the units that only this process can end

    @classmethod
    def begin(cls, counted: Sequence[tuple[Counter, str]], paid: Decision, units: int) -> Self:
        """In an outage, limits of under a day never get it."""
        holders = [pair for pair in counted if pair[0].is_quota or not paid.degraded]
        return cls(holders, paid.at, units, 0 if paid.degraded else paid.at, claimed=units)

    def end(self, unused: int, back: Refunded, owed: bool = False) -> "Estimate":
        """`back` has a time even if nothing was unused, unless Redis missed the refund."""
        told = max(back.at, self.at) if back.at and not owed else 0  # its clock may be ahead
        return Estimate(
            self.counted, self.at, -self.units, told, owed, unused, back.kept, -self.claimed
        )

    def refund_alone(self, back: Refunded) -> "Estimate":
        """The end of one that SQL was never told of, and that was given back whole."""
        return self.end(self.units, back)._replace(units=0, claimed=0)

    def unclaim(self) -> "Estimate":
        """It stays open, and another process may end it."""
        return self._replace(units=0, claimed=-self.claimed)

    @property
    def only_unclaims(self) -> bool:
        return bool(self.claimed and not self.units)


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
    reserved_at: float = 0  # of such an `extra` that is billed on the terms of that time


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
    unused: int = 0  # as in Estimate
    turn: int = 0  # orders those of one millisecond, where a subject's limits changed within it
    # For each subject, pairs in one list: a charge's milliseconds after `first`, and its units.
    times: Sequence[Sequence[int]] = ()
    kept: int = 0  # as in Estimate
    reserved_at: int = 0  # as in Charge
    was_held: bool = False  # it is the end of an Estimate, or the units that one covered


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


class Claimed(NamedTuple):
    """A change in how much of one hold only the sender can end."""

    counter: str  # as in Spent
    subject: str
    at: int
    units: int


class Contents(NamedTuple):
    tallies: Sequence[Tally]
    spent: Sequence[Spent]
    names: dict[str, str]  # of tenants, by subject
    metered: Sequence[Metered] = ()
    once: Sequence[Once] = ()
    claims: Sequence[Claimed] = ()
    stalls: bool = False  # the sender has no thread between requests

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
                _each(Claimed, plain.claims),
                plain.stalls,
            )
        except (zlib.error, TypeError) as error:
            raise ValueError(error) from None


def _each(kind: Callable[..., T], rows: Iterable[Sequence[Any]]) -> list[T]:
    return [kind(*row) for row in rows]


def spent_of(counter: Counter, among: Iterable[Counter], plan: str = "", limit: str = "") -> Spent:
    """With no subjects yet. `among` are the counters that are charged with it."""
    beside = tuple(c.id for c in kin(counter, among) if c.is_quota)
    return Spent(plan, limit, _dumped(counter), (), beside=beside)


@functools.lru_cache(maxsize=1024)
def _dumped(counter: Counter) -> str:
    return json.dumps(counter.dump())
