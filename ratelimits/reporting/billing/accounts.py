"""An account's live use: reading it, and resetting it."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Reading
from ratelimits.models import Account, Limit
from ratelimits.models.history import moment
from ratelimits.policy import audit
from ratelimits.reporting.billing.overage import billed_overage
from ratelimits.reporting.usage import quotas
from ratelimits.reporting.usage.reports.clients import Client, Count, readings

_MOST_PARTS = 20  # keys or members that are read for a limit that counts each


class LimitUsage(NamedTuple):
    """For a limit on each key or member, the figures are those of the one that has used most."""

    limit: Limit
    meter: str
    amount: int  # after any override
    used: int  # with any overage, and without what credits paid for
    remaining: int  # of the amount
    resets_at: datetime | None  # None for a concurrency limit
    overage: int  # billed so far in its window, under earlier plans too
    credits: int  # prepaid units that are left, to be spent once `remaining` is 0


def usage(account: Account) -> list[LimitUsage]:
    """Raises Unavailable."""
    counts = [c for c in _client(account).counts(_MOST_PARTS) if c.subject and not c.counter.shadow]
    credits = {Count(c, account.subject) for count in counts for c in count.counter.credit_counters}
    quotas_alone = {c: c._replace(counter=replace(c.counter, credits=())) for c in counts}
    if (live := readings([*quotas_alone.values(), *credits])) is None:
        raise Unavailable("Redis is not answering, so live use cannot be read.")
    fullest: dict[Counter, Reading] = {}
    for count, alone in quotas_alone.items():
        if count.counter not in fullest or live[alone].used > fullest[count.counter].used:
            fullest[count.counter] = live[alone]
    rows = Limit.objects.select_related("plan", "endpoint").in_bulk(c.limit_id for c in fullest)
    own = {c.counter: fullest[c.counter] for c in counts if c.subject == account.subject}
    billed = billed_overage(account, own)
    return [
        _entry(
            rows[c.limit_id],
            reading,
            billed.get(c, 0),
            [live[Count(x, account.subject)] for x in c.credit_counters],
        )
        for c, reading in fullest.items()
        if c.limit_id in rows
    ]


def _entry(limit: Limit, reading: Reading, overage: int, credits: list[Reading]) -> LimitUsage:
    counter, used, reset_after = reading
    return LimitUsage(
        limit,
        counter.meter,
        counter.rate.amount,
        used,
        reading.remaining,
        moment(round(clock.now() + reset_after)) if counter.rate.period else None,
        overage,
        sum(credit.remaining for credit in credits if credit.reset_after),
    )


def reset(account: Account, meter: str | None = None) -> None:
    """Raises Unavailable."""
    counts = _client(account).own_counts()
    if meter is not None:
        known, meter = sorted({counter.meter for counter, _ in counts}), meter.strip().lower()
        if meter not in known:
            raise ValueError(f"No limit of {account} has the meter {meter!r}. They have {known}.")
        counts = [count for count in counts if count[0].meter == meter]
    quotas.reset(counts)
    summary = f"budget of {account}" + (f" ({meter})" if meter else "")
    audit.record("account", account.pk, "reset", summary, account_id=account.pk)


def _client(account: Account) -> Client:
    client = Client.find(account.subject) if account.pk else None
    if not (client and client.caller):
        raise Account.DoesNotExist(f"The account {account.slug!r} is not in the database.")
    return client
