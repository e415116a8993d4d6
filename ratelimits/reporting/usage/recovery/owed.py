"""Giving Redis the units and refunds that SQL knows it has missed."""

from collections.abc import Collection

from django.db import router
from django.db.models import QuerySet

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import CHARGE, Restore
from ratelimits.engine.store import store
from ratelimits.models import Quota, Refund, Run
from ratelimits.models.history import moment
from ratelimits.reporting.usage.ledger import Ledger, holds
from ratelimits.reporting.usage.ledger.rows import counter_of, rows_of
from ratelimits.reporting.usage.upserts import chunks


def charge() -> None:
    """Add what Redis never saw. Raises Unavailable.

    Raising to the ledger would come short for a client who is still calling, since the ledger
    lags. If this fails, `restore.repair` makes up for it.
    """
    with Run.lock():
        found = list(_owing().filter(ends_at__gt=moment(clock.now())).values_list("pk", "counter"))
        for refund in Refund.objects.all():
            store().debts.owe(counter_of(refund.counter), refund.subject, refund.at, -refund.units)
            refund.delete()
    store().pay_debts()  # now, since a quota that is rebuilt has had its refunds
    found.sort(key=lambda row: _longest_first(row[1]))
    for some in chunks([pk for pk, _ in found]):
        mine = begin_adding(some)
        with Run.lock() as using:
            adding = Quota.objects.filter(pk__in=mine, repair=Quota.Repair.ADDING)
            _add_owed(using, list(adding))
            adding.update(owed=0, repair=Quota.Repair.RAISE)


def _owing() -> QuerySet[Quota]:
    rows = Quota.objects.using(router.db_for_write(Quota))
    return rows.filter(owed__gt=0, repair=Quota.Repair.RAISE)


def is_owing(row: Quota) -> bool:
    return row.owed > 0 and row.repair == Quota.Repair.RAISE


def begin_adding(ids: Collection[int]) -> list[int]:
    """Commit first that Redis may have their debts, so that no failure has them added twice."""
    owing = _owing().filter(pk__in=ids).values_list("pk", flat=True)
    if not owing.exists():
        return []
    with Run.lock():
        found = list(owing)
        Quota.objects.filter(pk__in=found).update(repair=Quota.Repair.ADDING)
    return found


def _longest_first(counter: str) -> int:
    """Or a new counter would take over a shorter one's debt, and then add its own."""
    return -counter_of(counter).rate.period


def _add_owed(using: str, rows: Collection[Quota]) -> None:
    held = holds.of(using, {row.subject for row in rows})
    with_holds = holds.preview(using, rows_of(using, {h.subject for h in held}), held)
    for row in sorted(rows, key=lambda row: _longest_first(row.counter)):
        ledger = Ledger.of(row)
        if row.subject in with_holds:
            ledger = with_holds[row.subject].ledger(ledger.counter)
        charge_newest(ledger, row.subject, row.owed)


def charge_newest(ledger: Ledger, subject: str, owed: int) -> None:
    """Each at its own time, or a long outage would keep it counting for that much longer."""
    quota, now = Budget.apart(ledger.counter), clock.now() * 1000
    if owed and not (ledger.is_bucket or ledger.counter.credits):  # a raise may have left gaps
        owed -= store().restore(quota, subject, ledger.to_restore()._replace(owed=owed)).raised
    elif ledger.is_fixed:  # its window may have opened on an earlier calendar
        opened = [(at, 0) for at, _ in ledger.entries[:1]]
        store().restore(quota, subject, Restore(opened, ledger.ends, ledger.share))
    for at, units in reversed(ledger.counting(now)):
        if part := min(units, owed):
            store().amend(quota, subject, CHARGE, part, 1, at)
            owed -= part
    if owed and ledger.counter.credits and ledger.left(now) <= 0:  # they paid for the rest
        store().amend(quota, subject, CHARGE, owed)
