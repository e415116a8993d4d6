"""Quotas as SQL has them: reading those in force, and resetting them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from django.db import router
from django.db.models import F, Q, QuerySet

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.outage.record import family_of
from ratelimits.engine.protocol import RESET
from ratelimits.engine.rates import DAY
from ratelimits.engine.store import store
from ratelimits.models import Account, APIKey, Hold, Quota, Refusal, Run, Span
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import Caller, Tenant, read_accounts
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.live import policy
from ratelimits.reporting.usage import collection, rollup
from ratelimits.reporting.usage.batches import is_recorded, kin
from ratelimits.reporting.usage.ledger import Ledger, holds, posting
from ratelimits.reporting.usage.ledger.past import left_calendars
from ratelimits.reporting.usage.ledger.rows import counter_of, place
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject

_SETTLED_WITHIN = 3_600_000  # milliseconds


def filling(rows: QuerySet[Quota], percent: float, now: datetime) -> list[Quota]:
    """Those that may be this full. A row has the amount of its last charge, and of a whole period,
    so also those of anyone whom a quota has lately refused, or whose period may be a short one."""
    limits = policy().current().limit_by_id.values()
    quotas = [limit.id for limit in limits if limit.id and limit.rate.period >= DAY]
    lately = Refusal.objects.filter(span=Span.DAY, start__gt=now - timedelta(days=2))
    refused = Q(subject__in=lately.filter(limit_id__in=quotas).values("subject"))
    likely = Q(hundredfold__gte=F("amount") * percent) | refused
    current = rows.filter(ends_at__gt=now, used__gt=0).alias(hundredfold=F("used") * 100)
    found: list[Quota] = list(current.filter(likely))
    for ids in chunks(list(left_calendars(now).values_list("account", flat=True).distinct())):
        found += current.filter(~likely, subject__in=[Kind.ACCOUNT.of(pk) for pk in ids])
    return found


def in_force(rows: Iterable[Quota]) -> list[Quota]:
    """Each with the amount and the label that its limit has now, after any edit or override,
    and its use less any recent estimates.

    Without those of a limit that is set in code, was deleted, or has been replaced.
    """
    return [row for row, _counter in with_counters(rows)]


def with_counters(rows: Iterable[Quota]) -> Iterator[tuple[Quota, Counter | None]]:
    """Those `in_force`, each with what counts it now, where its subject's plan can be told."""
    found, snapshot = list(rows), policy().current()
    _leave_out_estimates(found)
    owners, plans = _owners({row.subject for row in found}), snapshot.plans
    plan_of = {limit.id: limit.plan_id for limit in snapshot.rows.limits}
    known: dict[object, EffectiveLimits] = {}
    for row in found:
        if row.limit_id not in plan_of:
            continue
        plan = plans.get(plan_of[row.limit_id] or 0)
        has_left = plan and snapshot.by_slug.get(row.plan, plan) != plan
        if has_left and not Kind.ACCOUNT.holds(row.subject):
            continue
        tenant = Tenant("", plan.slug if plan else row.plan)
        caller = owners.get(row.subject) or Caller(Subject(row.subject), tenant=tenant)
        alike = (caller.account.plan_id, caller.variant()) if caller.account else tenant
        limits = known.get(alike) or known.setdefault(alike, all_limits(snapshot, caller))
        if counter := _counter_now(row, limits):
            row.amount, row.limit = counter.rate.capacity, limits.label(counter)
            if row.counter:
                row.amount -= Ledger.of(row).withheld_of(row.amount)
            if counter.limit_id != row.limit_id and limits.plan:
                row.plan, row.counter = limits.plan.slug, json.dumps(counter.dump())
                row.limit_id = counter.limit_id or 0
            yield row, counter
        elif not Kind.ACCOUNT.holds(row.subject):
            yield row, None


def _counter_now(row: Quota, limits: EffectiveLimits) -> Counter | None:
    """That of its own limit or, on an account's new plan, the one that goes on with its count."""
    counters = limits.budget.counters
    own = next((c for c in counters if c.limit_id == row.limit_id), None)
    if own or not (row.counter and Kind.ACCOUNT.holds(row.subject)):
        return own
    algorithm = counter_of(row.counter).rate.algorithm
    alike = (c for c in counters if c.is_quota and c.rate.algorithm is algorithm)
    return next((c for c in alike if place(c, row.subject) == row.digest), None)


def _leave_out_estimates(rows: Sequence[Quota]) -> None:
    """Or someone would be told of use that may yet be given back. An old one is taken to stand."""
    using, now = router.db_for_write(Hold), clock.now() * 1000
    for some in chunks(rows):
        held = holds.of(using, {row.subject for row in some})
        units = holds.by_family(held.filter(at__gt=now - _SETTLED_WITHIN))
        for row in (row for row in some if units and row.counter):
            if estimated := units.get(family_of((counter_of(row.counter), row.subject))):
                row.used = max(row.used - estimated, Ledger.of(row).used(now))


def _owners(subjects: Collection[str]) -> dict[str, Caller]:
    """The account of each subject that is one, or is a key."""
    using = router.db_for_write(Account)
    ids = {s: int(Subject(s).id) for s in subjects if Kind.ACCOUNT.holds(s)}
    for some in chunks([int(Subject(s).id) for s in subjects if Kind.KEY.holds(s)]):
        keys = APIKey.objects.using(using).filter(pk__in=some).values_list("pk", "account")
        ids |= {Kind.KEY.of(pk): account for pk, account in keys}
    callers: dict[int, Caller] = {}
    for some in chunks(list(set(ids.values())), 10_000):
        callers.update(read_accounts(using, some))
    return {subject: callers[pk] for subject, pk in ids.items() if pk in callers}


def reset(counted: Iterable[tuple[Counter, str]]) -> None:
    """Forget the use of these (counter, subject) pairs, in Redis and in SQL. Raises Unavailable.

    Batches that are still on their way add nothing from before the reset to the new window.
    """
    pairs = list(counted)
    tallies().flush()
    collection.store_waiting()  # what credits have paid, and any overage, stay on the statement
    with Run.lock() as using:
        # A clock that stands still could not tell this process's earlier calls from later ones.
        rollup.store_batches(tallies().keeper.unsaved.batches())
        recorded = []
        for counter, subject in pairs:
            at = int(store().amend(Budget.alone(counter), subject, RESET).at)
            if is_recorded(subject):
                recorded += [(each, subject, at) for each in _with_family(counter, subject)]
        posting.reset(using, recorded)
    store().refusals.forget(tuple(subject for _, subject in pairs))


def _with_family(counter: Counter, subject: str) -> list[Counter]:
    """The quotas to forget with a counter: its family's too, which it could take use back from."""
    dumps = Quota.objects.filter(subject=subject).exclude(digest=None).values_list("counter")
    stored = (counter_of(dumped) for (dumped,) in dumps)
    family = kin(counter, stored) if counter.carries else []
    return [*family, counter] if counter.is_quota else family
