"""The overage that an account has been billed so far, quota by quota."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from django.db.models import Sum

from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Reading
from ratelimits.engine.rates import Algorithm
from ratelimits.models import Account, Excess, PastTerms, Quota
from ratelimits.models.history import moment
from ratelimits.policy.cache.sql import SQLUnavailable, database
from ratelimits.policy.live import policy
from ratelimits.reporting.billing import statements
from ratelimits.reporting.usage import collection
from ratelimits.reporting.usage.ledger import Ledger, window_at
from ratelimits.reporting.usage.ledger.rows import place
from ratelimits.reporting.usage.meters import QUARTER_HOUR
from ratelimits.reporting.usage.tallies import tallies

_STORED_WITHIN = 300  # seconds


def billed_overage(account: Account, live: Mapping[Counter, Reading]) -> dict[Counter, int]:
    """In each quota's window. Live use cannot tell, once a quota has been changed or reset."""
    quotas = [counter for counter in live if counter.is_quota and not counter.group]
    if quotas and conf().ENABLED and _may_be_unstored(account, [live[quota] for quota in quotas]):
        tallies().flush()
        collection.store_waiting()
    found: dict[Counter, int] = {}
    for meter in {quota.meter for quota in quotas}:
        on_meter = [quota for quota in quotas if quota.meter == meter]
        billed = [quota for quota in on_meter if quota.billed]
        if len(billed) > 1:
            found |= {quota: _of_label(account, quota) for quota in billed}
        else:  # if none is billed now, an earlier plan's may have been
            quota = max(billed or on_meter, key=lambda quota: (not quota.label, quota.rate.period))
            found[quota] = _of_meter(account, quota)
    return found


def overage_without_waiting(subject: str, live: Reading) -> int:
    """Of one quota, for a request: it stores no batches, and judges those by today's amount."""
    if live.counter.overage == 0:
        return 0
    try:
        ledger = policy().sql.query(_ledger, subject, live.counter)
    except SQLUnavailable:
        return live.overage
    now = clock.now() * 1000
    billed = ledger.paid_apart(now)
    return billed + max(live.used - max(ledger.used(now), live.counter.rate.capacity + billed), 0)


def _ledger(using: str, subject: str, quota: Counter) -> Ledger:
    running = Quota.objects.using(using).filter(ends_at__gt=moment(clock.now()))
    row = running.filter(digest=place(quota, subject)).first()
    return Ledger.of(row) if row else Ledger(quota)


def _may_be_unstored(account: Account, live: Iterable[Reading]) -> bool:
    """Storing what waits takes the lock on history, which most accounts can do without."""
    if any(quota.serves_past_amount or used > quota.rate.capacity for quota, used, _ in live):
        return True
    lately = moment(clock.now() - _STORED_WITHIN)
    return PastTerms.objects.filter(account=account, until__gt=lately).exists()


def _of_meter(account: Account, quota: Counter) -> int:
    rows = Excess.objects.filter(subject=account.subject, meter=quota.meter)
    in_window = rows.filter(start__gte=_window_start(account, quota))
    return int(in_window.aggregate(units=Sum("overage"))["units"] or 0)


def _of_label(account: Account, quota: Counter) -> int:
    """A statement has one figure for all labels, but each ledger keeps its part."""
    return _ledger(database(), account.subject, quota).paid_apart(clock.now() * 1000)


def _window_start(account: Account, quota: Counter) -> datetime:
    now, fixed = int(clock.now()), quota.rate.algorithm is Algorithm.FIXED_WINDOW
    if fixed and quota.rate.window == "month":  # it keeps its edges when the billing day changes
        current = Account.objects.get(pk=account.pk)
        return statements.holding([current], moment(now))[0].starts_at
    start = window_at(quota, now * 1000)[0] // 1000 if fixed else now - quota.rate.period
    return moment(start - start % QUARTER_HOUR)
