"""Opening subjects' quotas on today's terms, in Redis and in SQL, by charging them nothing."""

from collections.abc import Iterator, Mapping
from copy import copy
from datetime import datetime

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import CHARGE
from ratelimits.engine.store import store
from ratelimits.models import Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits, plan_of, subject_of
from ratelimits.policy.live import policy
from ratelimits.reporting.usage.batches import Spent, kin, spent_of
from ratelimits.reporting.usage.ledger import Ledger, posting
from ratelimits.reporting.usage.ledger.rows import counter_of, place, rows_of
from ratelimits.reporting.usage.owners import with_callers
from ratelimits.reporting.usage.recovery import restore
from ratelimits.reporting.usage.upserts import chunks

_AT_ONCE = 400  # subjects


def open_quotas(changed_at: Mapping[str, datetime]) -> None:
    """Each subject comes with the time of its new terms. One that is open is left as it is."""
    for some in chunks(list(changed_at.items()), _AT_ONCE):
        with Run.lock() as using:
            spent = list(_open_all(using, dict(some)))
            posting.post(using, spent, {})
        # A repair that cannot reach Redis would leave it unknown whether debts had been added.
        if spent and not any(each.owed for each in spent):
            restore.repair()


def open_in_redis(budget: Budget, subject: str) -> bool:
    """It may know of calls that SQL does not yet. False if it is down."""
    try:
        store().amend(budget, subject, CHARGE, 0, 0)
    except Unavailable:
        return False
    return True


def _open_all(using: str, changed_at: Mapping[str, datetime]) -> Iterator[Spent]:
    """Opens each new quota or window in Redis, and yields the same for its ledger."""
    snapshot = policy().current()
    known: dict[object, EffectiveLimits] = {}
    for subject, caller, rows in with_callers(using, rows_of(using, changed_at)):
        alike = (plan_of(snapshot, caller), caller.variant())
        limits = known.get(alike) or known.setdefault(alike, all_limits(snapshot, caller))
        counters = _counters_of(limits, subject, caller, counter_of(rows[0].counter).group)
        quotas = [counter for counter in counters if counter.is_quota]
        plan = limits.plan.slug if limits.plan else ""
        for counter in quotas:
            spent = spent_of(counter, quotas, plan, limits.label(counter))
            spent = spent._replace(subjects=[subject], units=[0])
            if at := _opens_at(using, spent, rows, changed_at[subject]):
                # With its whole family, so that Redis can tell which limits have been replaced.
                missed = not open_in_redis(Budget.alone(counter, *kin(counter, counters)), subject)
                yield spent._replace(first=at, owed=missed)


def _counters_of(
    limits: EffectiveLimits, subject: str, caller: Caller, group: str
) -> list[Counter]:
    """The caller's own subject stands in for a key or user that it lacks, so it may have any."""
    return [
        counter
        for counter in limits.budget.counters
        if counter.group == group
        and subject in (caller.subject, subject_of(limits.pers[counter.per], caller, ""))
    ]


def _opens_at(using: str, spent: Spent, rows: list[Quota], changed_at: datetime) -> int | None:
    """The Unix millisecond at which to open the quota, or None if it needs no opening."""
    quota, now = counter_of(spent.counter), moment(clock.now())
    at, running = int(changed_at.timestamp() * 1000), [r for r in rows if r.ends_at > changed_at]
    row = next((r for r in running if r.digest == place(quota, spent.subjects[0])), None)
    if row is None:
        # An empty window would fix its calendar, and put an end to the last one's use.
        others = kin(quota, (counter_of(each.counter) for each in running))
        replaces = any(other.id not in spent.beside for other in others)
        return at if replaces or _would_inherit(using, spent._replace(first=at), rows) else None
    if row.ends_at <= now:  # so it takes over from any that has been charged since
        return int(now.timestamp() * 1000)
    ledger = Ledger.of(row)
    if ledger.is_bucket and ledger.counter.rate.amount != quota.rate.amount:
        return max(int(now.timestamp() * 1000), ledger.latest)  # as Redis is about to
    is_same = ledger.counter.rate.algorithm is quota.rate.algorithm
    return None if is_same else max(at, ledger.latest)


def _would_inherit(using: str, spent: Spent, rows: list[Quota]) -> bool:
    subject = spent.subjects[0]
    books = posting.preview(using, {subject: [copy(row) for row in rows]}, [spent])[subject]
    return books.ledger(counter_of(spent.counter)).used(spent.first) > 0
