"""Quotas as SQL has them: reading those in force, and resetting them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from django.db import router

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import RESET
from ratelimits.engine.store import store
from ratelimits.models import Account, APIKey, Hold, Quota, Run
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import Caller, Tenant, read_accounts
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.live import policy
from ratelimits.reporting.usage import collection, rollup
from ratelimits.reporting.usage.batches import is_recorded, kin
from ratelimits.reporting.usage.ledger import Ledger, holds, posting
from ratelimits.reporting.usage.ledger.rows import counter_of
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject

_SETTLED_WITHIN = 3_600_000  # milliseconds


def in_force(rows: Iterable[Quota]) -> list[Quota]:
    """Each with the amount and the label that its limit has now, after any edit or override,
    and its use less any recent estimates.

    Without those of a limit that is set in code, was deleted, or is on an account's old plan.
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
        tenant = Tenant("", plan.slug if plan else row.plan)
        caller = owners.get(row.subject) or Caller(Subject(row.subject), tenant=tenant)
        alike = (caller.account.plan_id, caller.variant()) if caller.account else tenant
        limits = known.get(alike) or known.setdefault(alike, all_limits(snapshot, caller))
        if counter := next((c for c in limits.budget.counters if c.limit_id == row.limit_id), None):
            row.amount, row.limit = counter.rate.capacity, limits.label(counter)
            yield row, counter
        elif not Kind.ACCOUNT.holds(row.subject):
            yield row, None


def _leave_out_estimates(rows: Sequence[Quota]) -> None:
    """Or someone would be told of use that may yet be given back. An old one is taken to stand."""
    using, now = router.db_for_write(Hold), clock.now() * 1000
    for some in chunks(rows):
        held = holds.of(using, {row.subject for row in some})
        units = holds.by_family(held.filter(at__gt=now - _SETTLED_WITHIN))
        for row in (row for row in some if units and row.counter):
            if estimated := units.get(holds.family_of(counter_of(row.counter), row.subject)):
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
