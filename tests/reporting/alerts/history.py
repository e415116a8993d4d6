"""History for the rules to find, and a run of the alerts' own part of the periodic task."""

import json

from ratelimits.engine import clock
from ratelimits.engine.counters import Counter
from ratelimits.models import Quota, Refusal, Span
from ratelimits.models.history import moment
from ratelimits.reporting.alerts.evaluation import evaluate
from ratelimits.reporting.alerts.sending.delivery import deliver


def minute(ago=0):
    return {"span": Span.MINUTE, "start": moment(clock.now() // 60 * 60 - 60 * ago)}


def refuse(*subjects, each=20, ago=range(5), **fields):
    """By default, just enough to be chronic under the default rule."""
    usual = {
        "plan": "basic",
        "code": "rate_limit_exceeded",
        "limit": "5/minute",
        "endpoint": "list",
    }
    Refusal.objects.bulk_create(
        Refusal(subject=subject, count=each, **minute(n), **usual | fields)
        for subject in subjects
        for n in ago
    )


def spend(account, used):
    limit, _ = account.plan.limits.get_or_create(
        rate__endswith="/day", defaults={"rate": "100/day"}
    )
    fields = {
        "plan": account.plan.slug,
        "limit_id": limit.pk,
        "counter": json.dumps(Counter(limit.parsed).dump()),
        "limit": str(limit.parsed),
        "amount": limit.parsed.amount,
        "ends_at": moment(clock.now() + 86400),
    }
    Quota.objects.create(subject=account.subject, used=used, **fields)


def run():
    evaluate()
    deliver()
