"""Opening an account's limits as soon as its plan or its calendar changes."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models.signals import post_save

from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.models import Account
from ratelimits.policy.accounts import account_counters
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.reporting.usage.batches import Charge
from ratelimits.reporting.usage.opening import open_in_redis
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.subjects import Kind


def follow_edits() -> None:
    post_save.connect(_account_saved, Account)


def _account_saved(instance: Account, using: str, **kwargs: Any) -> None:
    if instance.terms_changed and conf().ENABLED:
        transaction.on_commit(partial(_open_at_once, instance.pk), using)


def _open_at_once(account_id: int) -> None:
    """By the periodic run the old limits may have ended, or the account have moved again."""
    subject = Kind.ACCOUNT.of(account_id)
    with contextlib.suppress(SQLUnavailable):
        if own := [replace(c, per=0) for c, who in account_counters(account_id) if who == subject]:
            missed = not open_in_redis(Budget(own), subject)
            quotas = [(counter, subject) for counter in own if counter.is_quota]
            tallies().charges.append(Charge(quotas, [(clock.now() * 1000, 0)], owed=missed))
