"""Opening subjects' quotas on today's terms, in Redis and in SQL, by charging them nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime

from django.db.models import Q

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import CHARGE
from ratelimits.engine.store import store
from ratelimits.models import APIKey, Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import Caller, Tenant, read_accounts, read_keys, read_users
from ratelimits.policy.limits import EffectiveLimits, plan_of, subject_of
from ratelimits.policy.live import policy
from ratelimits.reporting.usage.batches import Spent, kin, spent_of
from ratelimits.reporting.usage.ledger import Ledger, posting
from ratelimits.reporting.usage.ledger.rows import counter_of, place, rows_of
from ratelimits.reporting.usage.recovery import restore
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject

_AT_ONCE = 400  # subjects


def open_quotas(changed_at: Mapping[str, datetime]) -> None:
    """Each subject comes with the time of its new terms. Repeating it changes nothing."""
    for some in chunks(list(changed_at.items()), _AT_ONCE):
        with Run.lock() as using:
            spent = list(_open_all(using, dict(some)))
            posting.post(using, spent, {})
        if spent and not any(each.owed for each in spent):  # it would put Redis's debts in doubt
            restore.repair()


def open_in_redis(budget: Budget, subject: str) -> bool:
    """It may know of calls that SQL does not yet. False if it is down."""
    try:
        store().amend(budget, subject, CHARGE, 0, 0)
    except Unavailable:
        return False
    return True


def _open_all(using: str, changed_at: Mapping[str, datetime]) -> Iterator[Spent]:
    """Opens each new quota or window in Redis, and yields the same for its ledger."""
    stored = {subject: rows for subject, rows in rows_of(using, changed_at).items() if rows}
    callers, snapshot = _account_callers(using, stored), policy().current()
    known: dict[object, EffectiveLimits] = {}
    for subject, rows in stored.items():
        for group, own in _by_group(rows).items():
            if not (caller := callers.get(subject) or _on_last_plan(Subject(subject), own)):
                continue
            alike = (plan_of(snapshot, caller), caller.variant())
            limits = known.get(alike) or known.setdefault(alike, all_limits(snapshot, caller))
            counters = [
                counter
                for counter in limits.budget.counters
                if counter.group == group
                and subject in (caller.subject, subject_of(limits.pers[counter.per], caller, ""))
            ]
            yield from _open(subject, limits, counters, own, changed_at[subject])


def _open(
    subject: str,
    limits: EffectiveLimits,
    counters: list[Counter],
    rows: Iterable[Quota],
    changed_at: datetime,
) -> Iterator[Spent]:
    running = {row.digest: row for row in rows if row.ends_at > changed_at}
    quotas = [counter for counter in counters if counter.is_quota]
    for counter in quotas:
        if (at := _opens_at(counter, running.get(place(counter, subject)), changed_at)) is None:
            continue
        whole = Budget.alone(counter, *kin(counter, counters))  # or it would replace nothing
        missed = not open_in_redis(whole, subject)
        plan = limits.plan.slug if limits.plan else ""
        spent = spent_of(counter, quotas, plan, limits.label(counter))
        yield spent._replace(subjects=[subject], units=[0], first=at, owed=missed)


def _opens_at(quota: Counter, row: Quota | None, changed_at: datetime) -> int | None:
    """The Unix millisecond from which its ledger is to count for it. None if it does already."""
    at, now = int(changed_at.timestamp() * 1000), moment(clock.now())
    if row is None:
        return at
    if row.ends_at <= now:  # so it takes over from any that has been charged since
        return int(now.timestamp() * 1000)
    ledger = Ledger.of(row)
    if ledger.is_bucket and ledger.counter.rate.amount != quota.rate.amount:
        return max(int(now.timestamp() * 1000), ledger.latest)  # as Redis is about to
    is_same = ledger.counter.rate.algorithm is quota.rate.algorithm
    return None if is_same else max(at, ledger.latest)


def _by_group(rows: Iterable[Quota]) -> dict[str, list[Quota]]:
    groups = defaultdict(list)
    for row in rows:
        groups[counter_of(row.counter).group].append(row)
    return groups


def _account_callers(using: str, subjects: Collection[str]) -> dict[str, Caller]:
    """For those of the subjects that are an account, or one of its keys or members."""
    accounts, keys, users = (
        [Subject(subject).id for subject in subjects if kind.holds(subject)]
        for kind in (Kind.ACCOUNT, Kind.KEY, Kind.USER)
    )
    found: dict[str, Caller] = {}
    for pk, caller in read_accounts(using, [*map(int, accounts)]):
        found[Kind.ACCOUNT.of(pk)] = caller
    chains = APIKey.objects.using(using).filter(Q(pk__in=keys) | Q(lineage__in=keys))
    for digests in chunks([*filter(None, chains.values_list("digest", flat=True))]):
        found |= {subject_of("key", caller, ""): caller for _, caller in read_keys(using, digests)}
    return found | {Kind.USER.of(pk): c for pk, c in read_users(using, users) if c.account}


def _on_last_plan(subject: Subject, rows: Iterable[Quota]) -> Caller | None:
    """With no account, only a request says what the plan is. None for a deleted account or key."""
    if subject.kind in (Kind.ACCOUNT, Kind.KEY):
        return None
    last = max(rows, key=lambda row: Ledger.of(row).latest)
    return Caller(subject, tenant=Tenant(subject.id, last.plan))
