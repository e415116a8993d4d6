"""Bringing the quotas in Redis up to their ledgers in SQL."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from django.db import router

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.decision import Decision
from ratelimits.engine.store import store
from ratelimits.models import Hold, Quota, Run
from ratelimits.models.history import moment
from ratelimits.reporting.usage.ledger import Ledger, holds, posting
from ratelimits.reporting.usage.ledger.rows import (
    BySubject,
    counter_of,
    credit_places,
    rows_of,
    write,
)
from ratelimits.reporting.usage.recovery import checkpoints, credits, estimates, marks, owed
from ratelimits.reporting.usage.recovery.checkpoints import Repaired
from ratelimits.reporting.usage.upserts import chunks


def repair(stored_until: float = 0) -> int:
    """Repair the marked quotas that Redis can be reached for. Returns how many.

    `stored_until` is as in `credits.realign`.
    """
    runs = Run.objects.using(router.db_for_write(Run))
    unrepaired = runs.values_list("unrepaired_at", flat=True).first()
    marked = Quota.objects.using(router.db_for_write(Quota)).filter(repair__gt=Quota.Repair.NONE)
    found = marked.values_list("pk", "subject", "used", "amount")
    ids: dict[str, list[int]] = {}  # by subject, those that are nearest to a limit first
    for pk, subject, *_ in sorted(found, key=lambda row: -row[2] / max(row[3], 1)):
        ids.setdefault(subject, []).append(pk)
    count, complete = 0, True
    for subjects in chunks(list(ids)):
        owed.begin_adding([pk for subject in subjects for pk in ids[subject]])  # a raise adds too
        with Run.lock() as using:  # so that use from before a reset never comes back
            stored = _without_debtors(rows_of(using, subjects))
            held = list(holds.of(using, stored.keys()))
            credits.realign(using, stored, held, stored_until)
            due = {subject: _due(rows) for subject, rows in stored.items()}
            repaired = _repair_all(using, stored, due, held)
        count, complete = count + repaired, complete and repaired == sum(map(len, due.values()))
    if unrepaired and complete:
        runs.filter(unrepaired_at=unrepaired).update(unrepaired_at=0)
    return count


def _without_debtors(stored: BySubject) -> BySubject:
    """A debt that has only just been posted waits for `owed.charge`."""
    return {who: rows for who, rows in stored.items() if not any(map(owed.is_owing, rows))}


def _due(rows: Collection[Quota]) -> list[Quota]:
    """Those of one subject's rows to repair now. A quota and its credits go together.

    Shortest first: a call in between would take a longer quota's use to be recent.
    """
    marked, now = {row.digest for row in rows if row.repair}, moment(clock.now())
    due = [r for r in rows if r.repair or (r.ends_at > now and marked & {*credit_places(r)})]
    places = _with_credits(due)
    return sorted((row for row in rows if row.digest in places), key=_order)


def _with_credits(rows: Iterable[Quota]) -> set[int | None]:
    return {digest for row in rows for digest in (row.digest, *credit_places(row))}


def _order(row: Quota) -> tuple[bool, int]:
    counter = counter_of(row.counter)
    return bool(counter.credit), counter.rate.period


def _repair_all(using: str, stored: BySubject, due: BySubject, held: Collection[Hold]) -> int:
    lost_at = Run.objects.using(using).get().lost_at * 1000
    exposed, unplaced = estimates.exposed(using, held, lost_at)
    misplaced = set(marks.places(using, holds.as_charges(unplaced)))
    rebuilt = [row for rows in due.values() for row in rows if _is_rebuilt(row, misplaced)]
    afresh, rebuilt_for = _with_credits(rebuilt), {row.subject for row in rebuilt}
    to_add = {*exposed, *(hold for hold in held if hold.subject in rebuilt_for)}
    with_holds = holds.preview(using, {h.subject: stored[h.subject] for h in to_add}, to_add)
    held_on: dict[int | None, int] = defaultdict(int)  # units, by Quota.digest
    for hold in to_add:
        held_on[holds.place_of(hold)] += hold.units
    repairs: list[Repaired] = []
    for subject, rows in due.items():
        with contextlib.suppress(Unavailable):
            for row in rows:
                books, is_rebuilt = with_holds.get(subject), row.digest in afresh
                repairs.append(_repair(row, books, held_on[row.digest], is_rebuilt, lost_at))
    write(using, [each.row for each in repairs])
    if store().server:  # or else each process has a count of its own
        with contextlib.suppress(Unavailable):
            checkpoints.take(using, repairs, lost_at)
    holds.note_placed(_placed(repairs, to_add, unplaced), max((r.at for r in repairs), default=0))
    return len(repairs)


def _placed(
    repairs: Collection[Repaired], added: Iterable[Hold], unplaced: Iterable[Hold]
) -> set[Hold]:
    """The holds that Redis has just been given, or is now taken to have."""
    reached = {each.row.subject for each in repairs}
    restored = {each.row.subject for each in repairs if each.was_restored}
    given = {hold for hold in added if hold.subject in restored}
    return given | {hold for hold in unplaced if hold.subject in reached}


def raise_quotas(subjects: Sequence[str]) -> None:
    """Ahead of `repair`, and with no lock, since a request waits. Raises Unavailable.

    A quota that is owed units is left to `owed.charge`, which would add that again.
    """
    rows = Quota.objects.using(router.db_for_write(Quota)).exclude(digest=None)
    current = rows.filter(subject__in=subjects, ends_at__gt=moment(clock.now()), owed=0)
    for row in sorted(current, key=lambda row: counter_of(row.counter).rate.period):
        _raise(row.subject, Ledger.of(row).with_undated())


def _is_rebuilt(row: Quota, misplaced: Collection[int]) -> bool:
    """A sliding quota gives an estimate back only from its own time, so where Redis may have lost
    one, no raise makes up for it."""
    return row.repair == Quota.Repair.REBUILD or (row.digest in misplaced and Ledger.of(row).slides)


def _repair(
    row: Quota, with_holds: posting.Books | None, own: int, afresh: bool, lost_at: float
) -> Repaired:
    """`own` is the units of those holds that were made on this very quota."""
    ledger = Ledger.of(row)
    raised = with_holds.ledger(ledger.counter) if with_holds else ledger
    if afresh or any(at <= lost_at for at, _ in raised.undated):
        raised = raised.with_undated()
    now = clock.now() * 1000
    reserved = max(raised.used(now) - ledger.used(now), 0)
    decision = _raise(row.subject, raised, afresh, reserved)
    restored, used = afresh or decision.raised > 0, decision.readings[0].used
    matched = afresh or (not ledger.slides and (restored or used == raised.used(decision.at)))
    inherited = max(reserved - own, 0)
    repaired = Repaired(row, int(decision.at), used, restored, row.owed > 0, matched, inherited)
    row.repair, row.owed = Quota.Repair.NONE, 0
    if ledger.unseen and not ledger.unseen[1]:
        ledger.unseen = ledger.unseen[0], repaired.at
        row.spent = ledger.dump()
    if ledger.counter.credit:
        row.surplus = 0 if restored else row.surplus
    elif not (row.spent and decision.at >= ledger.ends):
        _note_reading(row, ledger, raised.counter.rate.amount, decision)
    return repaired


def _note_reading(row: Quota, ledger: Ledger, amount: int, decision: Decision) -> None:
    """Redis was read under this `amount`, which a hold may have been made under."""
    shown, row.used, reset_after = decision.readings[0]
    if ledger.is_fixed or not row.spent:  # Redis knows where an edit has moved a window's end
        row.ends_at = moment(round(decision.at + reset_after * 1000) / 1000)
    withheld = amount - shown.rate.amount
    if row.spent and withheld and withheld != ledger.withheld_of(amount):
        ledger.share = (withheld - 0.5) / amount  # which rounds up to what Redis says
        row.spent = ledger.dump()


def _raise(subject: str, ledger: Ledger, afresh: bool = False, reserved: int = 0) -> Decision:
    held = ledger.to_restore()._replace(afresh=afresh, reserved=reserved)
    return store().restore(Budget.apart(ledger.in_redis), subject, held)
