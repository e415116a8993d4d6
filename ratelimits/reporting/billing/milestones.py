"""The points in an account's use that its customer should hear of, as SQL has them now."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from django.db.models import Max

from ratelimits.models import Credit, Excess, Limit, Quota
from ratelimits.models.history import digest
from ratelimits.reporting.alerts.events import timestamp
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.meters import QUARTER_HOUR
from ratelimits.reporting.usage.quotas import filling, in_force
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject

NEARLY = 80  # percent of a quota
LOW = 20  # percent of the latest credit
_LATELY = timedelta(minutes=5)


class Event(StrEnum):
    NEARLY_SPENT = "quota.nearly_spent"
    SPENT = "quota.spent"
    OVERAGE = "overage.started"
    CREDITS_LOW = "credits.low"


class Reached(NamedTuple):
    account_id: int
    event: Event
    digest: int  # the same for as long as it is the same news
    until: datetime
    figures: dict[str, Any]
    overtaken: bool = False  # by a later one, so it is not worth a message


def reached(now: datetime) -> Iterator[Reached]:
    yield from _of_quotas(now)
    yield from _of_credits(now)


def _of_quotas(now: datetime) -> Iterator[Reached]:
    own = Limit.objects.filter(per=Limit.Per.ACCOUNT).values("pk")
    near = filling(Quota.objects.filter(limit_id__in=own).exclude(counter=""), NEARLY, now)
    rows = in_force(row for row in near if Kind.ACCOUNT.holds(row.subject))
    over = Excess.objects.filter(start__gt=now - timedelta(days=1), overage__gt=0)
    latest = over.values_list("subject", "meter").annotate(Max("start"))
    overage_at = {(subject, meter): start.timestamp() for subject, meter, start in latest}
    for row in rows:
        ledger = Ledger.of(row)
        quota, amount = ledger.counter, row.amount
        used = _used(row, ledger, amount, now)
        since = overage_at.get((row.subject, quota.meter), -QUARTER_HOUR) + QUARTER_HOUR
        passed = {
            Event.NEARLY_SPENT: amount and used * 100 >= amount * NEARLY,
            Event.SPENT: amount and used >= amount,
            Event.OVERAGE: quota.overage != 0 and used > amount and since * 1000 > ledger.begins,
        }
        until = row.ends_at if ledger.is_fixed else now + timedelta(seconds=quota.rate.period)
        figures = {
            "limit": row.limit,
            "meter": quota.meter,
            "label": quota.label or None,
            "amount": amount,
            "used": used,
            "max_overage": quota.overage,
            "resets_at": timestamp(row.ends_at),
        }
        for event in (event for event, is_passed in passed.items() if is_passed):
            news = digest(event.value, row.digest, ledger.begins, row.amount)
            overtaken = event is Event.NEARLY_SPENT and used >= amount
            yield Reached(int(Subject(row.subject).id), event, news, until, figures, overtaken)


def _used(row: Quota, ledger: Ledger, amount: int, now: datetime) -> int:
    """Without earlier overage, while the plan has more to include and the cap lets calls in."""
    at = max(ledger.latest, (now - _LATELY).timestamp() * 1000)  # a bucket soon refills a little
    used, cap = row.used if ledger.is_fixed else ledger.used(at), ledger.counter.overage
    included = used - ledger.paid_apart(at) if ledger.counter.billed else used
    return included if included < amount and (cap is None or used < amount + cap) else used


def _of_credits(now: datetime) -> Iterator[Reached]:
    """Of those that are being spent. Each new credit makes it news again."""
    lately = Excess.objects.filter(start__gt=now - timedelta(days=1), from_credits__gt=0)
    spending = {(int(Subject(s).id), meter) for s, meter in lately.values_list("subject", "meter")}
    for ids in chunks(list({pk for pk, _ in spending})):
        held: dict[tuple[int, str], list[Credit]] = {}
        for credit in Credit.objects.filter(account__in=ids).order_by("pk"):
            held.setdefault((credit.account_id, credit.meter), []).append(credit)
        for pk, meter in spending & held.keys():
            latest, left = held[pk, meter][-1], sum(c.remaining for c in held[pk, meter])
            if left * 100 <= latest.units * LOW:
                news = digest(Event.CREDITS_LOW.value, latest.pk, latest.units)
                yield Reached(pk, Event.CREDITS_LOW, news, now + Excess.KEPT, {"meter": meter})
