"""Bringing the quotas in Redis up to their ledgers in SQL."""

import contextlib
from collections.abc import Collection, Sequence

from django.db import router
from django.db.models import Q, Sum

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.decision import Decision
from ratelimits.engine.store import store
from ratelimits.models import Hold, Quota, Run
from ratelimits.models.history import moment
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger, counter_of, holds, place, posting, write
from ratelimits.reporting.usage.recovery import checkpoints, credits, marks, owed
from ratelimits.reporting.usage.recovery.checkpoints import Repaired
from ratelimits.reporting.usage.upserts import chunks

_RESTORED_WITHIN = 4.0  # seconds; a restore could swallow an estimate that is made meanwhile


def repair() -> int:
    """Repair the marked quotas that Redis can be reached for. Returns how many."""
    runs = Run.objects.using(router.db_for_write(Run))
    unrepaired = runs.values_list("unrepaired_at", flat=True).first()
    marked = Quota.objects.using(router.db_for_write(Quota)).filter(repair__gt=Quota.Repair.NONE)
    found = marked.values_list("pk", "counter", "used", "amount")
    # Shortest first: a call in between would take a longer quota's use to be recent.
    in_order = sorted(found, key=lambda r: (counter_of(r[1]).rate.period, -r[2] / max(r[3], 1)))
    count, complete = 0, True
    for some in chunks([row[0] for row in in_order]):
        owed.begin_adding(some)  # as a raise does too
        with Run.lock() as using:  # so that use from before a reset never comes back
            rows = list(marked.filter(pk__in=some).exclude(owed.OWING))
            repaired = _repair_all(using, rows)
        count, complete = count + repaired, complete and repaired == len(rows)
    if unrepaired and complete:
        runs.filter(unrepaired_at=unrepaired).update(unrepaired_at=0)
    return count


def _repair_all(using: str, rows: Collection[Quota]) -> int:
    repairs: list[Repaired] = []
    lost_at = Run.objects.using(using).get().lost_at * 1000
    held = holds.of(using, {row.subject for row in rows})
    in_loss = Q(at__lte=lost_at + _RESTORED_WITHIN * 1000)
    misplaced = set(marks.places(using, _unplaced(using, held.filter(in_loss), lost_at)))
    rebuilt = {row.subject for row in rows if _is_rebuilt(row, misplaced)}
    lost = held.filter(in_loss | Q(subject__in=rebuilt))  # a rebuilt quota loses all
    with_holds = holds.preview(using, lost)
    for row in rows:
        with contextlib.suppress(Unavailable):
            books, afresh = with_holds.get(row.subject), _is_rebuilt(row, misplaced)
            repairs.append(_repair(row, books, afresh, lost_at))
    totals = held.values_list("subject").annotate(Sum("units"))
    credits.realign(using, repairs, {subject: int(units) for subject, units in totals})
    write(using, repaired := [each.row for each in repairs])
    if store().server:  # or else each process has a count of its own
        with contextlib.suppress(Unavailable):
            checkpoints.take(using, repairs, lost_at)
    holding = {row.subject for row in repaired} & with_holds.keys()
    latest = max((each.at for each in repairs), default=0)
    holds.note_placed(lost.filter(subject__in=holding), latest)
    return len(repaired)


def raise_quotas(subjects: Sequence[str]) -> None:
    """Ahead of `repair`, and with no lock, since a request waits. Raises Unavailable.

    A quota that is owed units is left to `owed.charge`, which would add that again.
    """
    rows = Quota.objects.using(router.db_for_write(Quota)).exclude(digest=None)
    current = rows.filter(subject__in=subjects, ends_at__gt=moment(clock.now()), owed=0)
    for row in sorted(current, key=lambda row: counter_of(row.counter).rate.period):
        _raise(row.subject, Ledger.of(row).with_undated())


def _unplaced(using: str, held: Collection[Hold], lost_at: float) -> list[Spent]:
    """Those that Redis may lack: it has lost data, or been restored, since it was given them."""
    charges, restored = holds.as_charges(held), dict[int, int]()
    places = [place(counter_of(each.counter), each.subjects[0]) for each in charges]
    for some in chunks(places):
        points = checkpoints.current(using).filter(digest__in=some)
        restored.update(points.values_list("digest", "restored_at"))
    return [
        charge
        for charge, hold, digest in zip(charges, held, places, strict=True)
        if hold.placed <= lost_at or hold.placed < restored.get(digest, 0)
    ]


def _is_rebuilt(row: Quota, misplaced: Collection[int]) -> bool:
    """A sliding quota gives an estimate back only from its own time, so where Redis may have lost
    one, no raise makes up for it."""
    return row.repair == Quota.Repair.REBUILD or (row.digest in misplaced and Ledger.of(row).slides)


def _repair(row: Quota, with_holds: posting.Books | None, afresh: bool, lost_at: float) -> Repaired:
    ledger = Ledger.of(row)
    raised = with_holds.ledger(ledger.counter) if with_holds else ledger
    if afresh or any(at <= lost_at for at, _ in raised.undated):
        raised = raised.with_undated()
    now = clock.now() * 1000
    decision = _raise(row.subject, raised, afresh, max(raised.used(now) - ledger.used(now), 0))
    was_short = afresh or decision.raised > 0 or row.owed > 0
    matched = afresh or (decision.raised > 0 and not ledger.slides)
    repaired = Repaired(row, int(decision.at), decision.readings[0].used, was_short, matched)
    row.repair, row.owed = Quota.Repair.NONE, 0
    if not (ledger.counter.credit or (row.spent and decision.at >= ledger.ends)):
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
