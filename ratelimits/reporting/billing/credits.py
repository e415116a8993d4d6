"""Keeping Redis in step with a credit that is edited, and telling whether one can be spent."""

import contextlib
import json
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models.signals import post_save

from ratelimits.conf import conf
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import Restore
from ratelimits.engine.rates import Rate
from ratelimits.engine.store import store
from ratelimits.models import Credit, Quota
from ratelimits.policy.callers import credit_of
from ratelimits.reporting.usage.ledger.rows import place
from ratelimits.reporting.usage.reports.clients import Client

_ANY_QUOTA = Rate.parse("1/month")


def counter_of(credit: Credit) -> Counter:
    """What counts its use. That is the same whichever quota it adds to."""
    return Counter(_ANY_QUOTA, meter=credit.meter, credits=(credit_of(credit),)).credit_counters[0]


def adds_to(credit: Credit) -> list[str]:
    """The quotas that it is spent after, in words. With none, nothing spends it."""
    effective = Client.find(credit.account.subject).effective
    if effective is None:
        return []
    counters = effective.budget.counters
    return [effective.label(c) for c in counters if any(x.id == credit.pk for x in c.credits)]


def follow_edits() -> None:
    post_save.connect(_credit_saved, Credit)


def _credit_saved(instance: Credit, created: bool, raw: bool, using: str, **kwargs: Any) -> None:
    if conf().ENABLED and not (created or raw):
        transaction.on_commit(partial(_renew, instance), using)


def _renew(credit: Credit) -> None:
    """Redis forgets what was spent when a credit expires, so it must hear of a later expiry."""
    counter, subject = counter_of(credit), credit.account.subject
    ledger = Quota.objects.filter(digest=place(counter, subject))
    ledger.update(counter=json.dumps(counter.dump()))
    ledger.filter(repair=Quota.Repair.NONE).update(repair=Quota.Repair.RAISE)
    spent = ledger.values_list("used", flat=True).first() or 0
    with contextlib.suppress(Unavailable):  # the periodic run does it then
        store().restore(Budget.alone(counter), subject, Restore([(0, spent)]))
