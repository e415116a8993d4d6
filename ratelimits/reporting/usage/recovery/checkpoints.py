"""Noting how far a restored quota is ahead of its ledger.

The ledger lags, so a quota that is raised to it still lacks the calls that were on their way. A
checkpoint holds Redis's lead over the ledger at one instant, and `late.py` works out from it which
of those calls Redis lacks.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from django.db import router
from django.db.models import QuerySet

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.store import store
from ratelimits.models import Checkpoint, Quota
from ratelimits.reporting.usage.ledger import Ledger, counter_of, credit_places, place, posting
from ratelimits.reporting.usage.meters import CLOSES_AFTER
from ratelimits.reporting.usage.upserts import chunks, upsert

LASTS = CLOSES_AFTER * 1000  # milliseconds: as long as a call may take to be tallied
_ARRIVE_WITHIN = 2000  # all but slow calls
_HURRIED = 20_000  # after a restore; later, the periodic run finishes it
_COLUMNS = ("counter", "restored_at", "matched_ledger", "read_at", "lead", "in_doubt")


class Repaired(NamedTuple):
    """What a repair did to one quota or credit."""

    row: Quota
    at: int  # by Redis's clock
    used: int  # in Redis, afterwards
    was_short: bool  # or may have been
    matched_ledger: bool  # as in Checkpoint


def current(using: str) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.using(using).filter(restored_at__gt=clock.now() * 1000 - LASTS)


def are_settling() -> bool:
    """Whether late units are still due for a recent restore."""
    now, points = clock.now() * 1000, current(router.db_for_write(Checkpoint))
    recent = points.filter(restored_at__gt=now - _HURRIED)
    return recent.filter(read_at__gt=now - 1.5 * _ARRIVE_WITHIN).exists()


def prune() -> None:
    Checkpoint.objects.filter(restored_at__lte=clock.now() * 1000 - LASTS).delete()


def take(using: str, repairs: Collection[Repaired], lost_at: float) -> None:
    """Of those that need one. Call it under the repair's own Run.lock. Raises Unavailable."""
    quotas = [each for each in repairs if not counter_of(each.row.counter).credit]
    _drop_behind_credits(using, [each.row for each in repairs if each.was_short])
    known = current(using).in_bulk([each.row.digest for each in quotas], field_name="digest")
    short = {each.row.digest for each in repairs if each.was_short}
    due: list[tuple[Repaired, Checkpoint]] = []
    for repaired in quotas:
        row, at, _, was_short, matched = repaired
        last = known.get(row.digest)
        is_first = not last or last.restored_at < lost_at
        if (
            was_short
            or short.intersection(credit_places(row))
            or (is_first and _may_hide_loss(row, lost_at, at))
        ):
            digest = place(counter_of(row.counter), row.subject)
            due.append(
                (repaired, Checkpoint(digest=digest, restored_at=at, matched_ledger=matched))
            )
        elif last and last.in_doubt and at - last.read_at >= _ARRIVE_WITHIN:
            due.append((repaired, last))
    with_credits = {each.row.subject for each, _ in due if credit_places(each.row)}
    stored = {r.digest: r for rows in posting.rows_of(using, with_credits).values() for r in rows}
    for repaired, point in due:
        credits = [stored[digest] for digest in credit_places(repaired.row) if digest in stored]
        point.counter, point.in_doubt = repaired.row.counter, False
        point.read_at, point.lead = _read_lead(repaired, credits)
    write(using, [point for _, point in due])


def _drop_behind_credits(using: str, raised: Iterable[Quota]) -> None:
    """A credit may be raised apart from its quota, whose lead is then out of date."""
    credits = {row.digest: row.subject for row in raised if counter_of(row.counter).credit}
    stored = posting.rows_of(using, set(credits.values())).values()
    stale = (row for rows in stored for row in rows if credits.keys() & credit_places(row))
    for some in chunks([place(counter_of(row.counter), row.subject) for row in stale]):
        Checkpoint.objects.using(using).filter(digest__in=some).delete()


def _may_hide_loss(row: Quota, lost_at: float, now: int) -> bool:
    """Calls on their way can make up for what Redis lost, so that the repair adds nothing."""
    return now - lost_at < LASTS and Ledger.of(row).latest > lost_at - 60_000


def _read_lead(repaired: Repaired, credits: Iterable[Quota]) -> tuple[int, int]:
    """Redis's time, and how many more units it then has than the quota's and credits' ledgers."""
    row, at, used, *_ = repaired
    ledgers = [Ledger.of(each) for each in (row, *credits)]
    if ledgers[0].counter.credits:  # all at one instant, since either may pay for a call
        seen = store().amend(Budget.apart(ledgers[0].in_redis), row.subject, PEEK)
        at, used = int(seen.at), sum(each.used for each in (seen.readings[0], *seen.credits))
    return at, max(used - sum(ledger.used(at) for ledger in ledgers), 0)


def write(using: str, points: Iterable[Checkpoint]) -> None:
    rows = [[point.digest, *(getattr(point, name) for name in _COLUMNS)] for point in points]
    upsert(using, Checkpoint, rows, unique=["digest"], replace=_COLUMNS)
