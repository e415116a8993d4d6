"""A caller's counters, found without a request: for the admin, the usage page and tasks."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from django.db import transaction
from django.db.models.signals import post_save

from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import CHARGE
from ratelimits.engine.store import store
from ratelimits.models import Account
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.policy.callers import Caller, Variant
from ratelimits.policy.limits import EffectiveLimits, plan_of, subject_of
from ratelimits.policy.live import policy
from ratelimits.policy.snapshot import Limit, Plan, Snapshot
from ratelimits.subjects import Kind


def account_caller(account_id: int) -> Caller | None:
    """Raises SQLUnavailable."""
    known = policy()
    known.current()
    return known.accounts.get(account_id) or known.find(known.accounts, account_id)


def all_limits(snapshot: Snapshot, caller: Caller) -> EffectiveLimits:
    """Every limit of the caller's plan, on every endpoint. For reading, not for charging."""
    plan = plan_of(snapshot, caller)
    limits: list[Limit] = snapshot.limits_on(plan, None)
    limits += caller.key.caps if caller.key else ()
    for endpoint in snapshot.endpoints.all:
        limits += [] if endpoint.exempt else snapshot.limits_on(plan, endpoint)
    return EffectiveLimits(
        snapshot, plan, [limit for limit in limits if limit.per != "name"], caller.variant()
    )


def account_counters(account_id: int) -> list[tuple[Counter, str]]:
    """The counters, each with its subject, that an account's use on any endpoint goes to."""
    caller, snapshot = account_caller(account_id), policy().current()
    if caller is None:
        return []
    limits = _account_wide(snapshot)(plan_of(snapshot, caller), caller.variant())
    return [(c, subject_of(limits.pers[c.per], caller, "")) for c in limits.budget.counters]


@runtime.per_schema_cache(2)
def _account_wide(snapshot: Snapshot) -> Callable[[Plan | None, Variant | None], EffectiveLimits]:
    @lru_cache(maxsize=4096)
    def under(plan: Plan | None, variant: Variant | None) -> EffectiveLimits:
        limits = [x for x in snapshot.limits(plan, None) if x.per in ("account", "everyone")]
        return EffectiveLimits(snapshot, plan, limits, variant)

    return under


def carry_use_across_plans() -> None:
    post_save.connect(_account_saved, Account)


def _account_saved(instance: Account, using: str, **kwargs: Any) -> None:
    if instance.terms_changed and conf().ENABLED:
        transaction.on_commit(partial(_start_new_counters, instance.pk), using)


def _start_new_counters(account_id: int) -> None:
    """A month takes over a day's use when it is first charged, and by then the day may be gone."""
    with contextlib.suppress(SQLUnavailable, Unavailable):
        counted = account_counters(account_id)
        subject = Kind.ACCOUNT.of(account_id)
        if own := [replace(counter, per=0) for counter, whose in counted if whose == subject]:
            store().amend(Budget(own), subject, CHARGE, 0, 0)
