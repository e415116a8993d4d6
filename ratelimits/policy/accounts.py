"""A caller's counters, found without a request: for the admin, the usage page and tasks."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from ratelimits import runtime
from ratelimits.engine.counters import Counter
from ratelimits.policy.callers import Caller, Variant
from ratelimits.policy.limits import EffectiveLimits, plan_of, subject_of
from ratelimits.policy.live import policy
from ratelimits.policy.snapshot import Limit, Plan, Snapshot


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


def with_todays_counters(
    counted: Iterable[tuple[Counter, str]], account: str, today: Iterable[tuple[Counter, str]]
) -> list[tuple[Counter, str]]:
    """Those that count this subject on all endpoints are replaced by its `account_counters`."""
    own = [(counter, who) for counter, who in today if who == account and not counter.group]
    return own + [(counter, who) for counter, who in counted if who != account or counter.group]


@runtime.per_schema_cache(2)
def _account_wide(snapshot: Snapshot) -> Callable[[Plan | None, Variant | None], EffectiveLimits]:
    @lru_cache(maxsize=4096)
    def under(plan: Plan | None, variant: Variant | None) -> EffectiveLimits:
        limits = [x for x in snapshot.limits(plan, None) if x.per in ("account", "everyone")]
        return EffectiveLimits(snapshot, plan, limits, variant)

    return under
