"""Making a restore exact for a client that keeps calling.

The ledger lags, so a quota that is raised to it still lacks the calls that were on their way. A
checkpoint notes how far Redis was ahead of the ledger at one instant. Each unit from before that
instant that reaches the ledger later comes off this lead, and what the lead does not cover is owed
to Redis. Whatever is in doubt is left out, so Redis is never given too much, and another checkpoint
makes up for it.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from django.db import router
from django.db.models import QuerySet

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.store import store
from ratelimits.models import Checkpoint, Quota, Refund
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger, counter_of, place, posting
from ratelimits.reporting.usage.ledger.holds import End
from ratelimits.reporting.usage.meters import CLOSES_AFTER
from ratelimits.reporting.usage.upserts import chunks, upsert

_LASTS = CLOSES_AFTER * 1000  # as long as a call may take to be tallied
_ARRIVES_WITHIN = 2000  # milliseconds, for all but slow calls
_HURRIED = 20_000  # milliseconds after a restore; later, the periodic run finishes it
_COLUMNS = ("counter", "at", "since", "rebuilt", "lead", "in_doubt")


class Repaired(NamedTuple):
    """What a repair did to one quota or credit."""

    row: Quota
    at: int  # by Redis's clock
    was_short: bool  # or may have been
    rebuilt: bool  # it then held just its ledger and its holds, each at its own time


def current(using: str) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.using(using).filter(since__gt=clock.now() * 1000 - _LASTS)


def are_settling() -> bool:
    """Whether late units are still due for a recent restore."""
    now = clock.now() * 1000
    waiting = Checkpoint.objects.using(router.db_for_write(Checkpoint))
    return waiting.filter(since__gt=now - _HURRIED, at__gt=now - 1.5 * _ARRIVES_WITHIN).exists()


def prune() -> None:
    Checkpoint.objects.filter(since__lte=clock.now() * 1000 - _LASTS).delete()


def take(using: str, repairs: Collection[Repaired], lost_at: float) -> None:
    """Of those that need one. Call it under the repair's own Run.lock. Raises Unavailable."""
    quotas = [each for each in repairs if not counter_of(each.row.counter).credit]
    known = current(using).in_bulk([each.row.digest for each in quotas], field_name="digest")
    short = {each.row.digest for each in repairs if each.was_short}
    due: list[tuple[Quota, Checkpoint]] = []
    for row, at, _, rebuilt in quotas:
        last = known.get(row.digest)
        if (
            rebuilt
            or short.intersection(_paying(row))
            or _is_first_since(lost_at, last, Ledger.of(row), at)
        ):
            due.append((row, Checkpoint(since=at, rebuilt=rebuilt)))
        elif last and last.in_doubt and at - last.at >= _ARRIVES_WITHIN:
            due.append((row, last))
    with_credits = {row.subject for row, _ in due if counter_of(row.counter).credits}
    stored = {r.digest: r for rows in posting.rows_of(using, with_credits).values() for r in rows}
    for row, point in due:
        credits = [Ledger.of(stored[digest]) for digest in _paying(row)[1:] if digest in stored]
        point.digest, point.counter, point.in_doubt = _paying(row)[0], row.counter, False
        point.at, point.lead = _lead(row.subject, Ledger.of(row), credits)
    _write(using, [point for _, point in due])


def _paying(row: Quota) -> list[int]:
    """The digests of a quota, and then of its credits."""
    quota = counter_of(row.counter)
    return [place(counter, row.subject) for counter in (quota, *quota.credit_counters)]


def _is_first_since(lost_at: float, last: Checkpoint | None, ledger: Ledger, now: int) -> bool:
    """Calls on their way can hide a loss from the repair, if the client was calling at the time."""
    was_calling = ledger.latest > lost_at - 60_000 and now - lost_at < _LASTS
    return was_calling and not (last and last.since >= lost_at)


def _lead(subject: str, quota: Ledger, credits: Iterable[Ledger]) -> tuple[int, int]:
    """Redis's time, and how many more units it then has than these ledgers."""
    seen = store().amend(Budget.alone(quota.counter.apart()), subject, PEEK)
    at, in_redis = int(seen.at), sum(each.used for each in (seen.readings[0], *seen.credits))
    return at, max(in_redis - sum(ledger.used(at) for ledger in (quota, *credits)), 0)


def post(using: str, spent: Iterable[Spent], ends: Sequence[End]) -> list[Spent]:
    """Call it under Run.lock, once the ledgers have these.

    Returns the ends that Redis has missed, and that only a rebuild can put right.
    """
    if not current(using).exists():
        return [end.spent for end in ends if end.missed]
    charges = [
        (_place(each, subject), each, times)
        for each in spent
        if each.times and not _is_added_anyway(each)
        for subject, times in zip(each.subjects, each.times, strict=True)
    ]
    ended = [(_place(end.spent, end.spent.subjects[0]), end) for end in ends]
    leads = _leads(using, {row[0] for row in charges} | {row[0] for row in ended})
    for digest, each, times in charges:
        if lead := leads.get(digest):
            for offset, units in zip(times[::2], times[1::2], strict=True):
                lead.count(each.counter, each.first + offset, units)
    missed = []
    for digest, end in ended:
        lead = leads.get(digest) if end.spent.told else None
        if not (lead.settle(end) if lead else not end.missed):
            missed.append(end.spent)
    for lead in leads.values():
        lead.pass_on_debt()
    _write(using, [lead.point for lead in leads.values()])
    return missed


def _is_added_anyway(spent: Spent) -> bool:
    """As an outage's use is: see `Books._charge`."""
    return spent.owed and not counter_of(spent.counter).credits


def _place(spent: Spent, subject: str) -> int:
    return place(counter_of(spent.counter), subject)


def _leads(using: str, digests: Collection[int]) -> dict[int, "_Lead"]:
    leads: dict[int, _Lead] = {}
    for some in chunks(list(digests)):
        points = current(using).in_bulk(some, field_name="digest")
        rows = Quota.objects.using(using).in_bulk(list(points), field_name="digest")
        leads |= {digest: _Lead(points[digest], row) for digest, row in rows.items()}
    return leads


class _Lead:
    """One checkpoint, while late units come off it."""

    def __init__(self, point: Checkpoint, row: Quota) -> None:
        self.point, self._row = point, row
        self._counts_from = max(Ledger.of(row).begins, point.at - _LASTS)

    def count(self, counter: str, at: int, units: int) -> None:
        point = self.point
        if units and self._counts_from <= at <= point.at:
            if at < point.at and counter == point.counter:
                point.lead -= units
            else:
                point.in_doubt = True

    def settle(self, end: End) -> bool:
        """Allow for the unused part of an estimate. False if that takes a rebuild."""
        point, spent = self.point, end.spent
        if spent.told == point.since if point.rebuilt else end.missed:
            return False
        if spent.first > point.at or not spent.unused:
            return True
        was_in_redis = end.placed >= point.since and spent.first != point.since
        came_back = was_in_redis and point.rebuilt and spent.told < point.since
        if came_back:
            refund = {"counter": spent.counter, "at": spent.first, "units": spent.unused}
            Refund.objects.create(subject=self._row.subject, **refund)
        elif spent.told < point.at:
            return True
        # A restored credit gives back only so much, to whichever estimates end first.
        is_sure = spent.first > point.since or not counter_of(spent.counter).credits
        if was_in_redis and is_sure and spent.told != point.at:
            self.count(spent.counter, spent.first, spent.unused)
        else:
            point.in_doubt = True
        return True

    def pass_on_debt(self) -> None:
        if self.point.lead < 0:
            self._row.owed, self.point.lead = self._row.owed - self.point.lead, 0
            self._row.save(update_fields=["owed"])


def _write(using: str, points: Iterable[Checkpoint]) -> None:
    rows = [[point.digest, *(getattr(point, name) for name in _COLUMNS)] for point in points]
    upsert(using, Checkpoint, rows, unique=["digest"], replace=_COLUMNS)
