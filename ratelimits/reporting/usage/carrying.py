"""Opening quotas after an edit or a change of plan, while the old ones still say what was spent.

A month takes over a day's use when it is first charged. With no call that day, this charges it.
It also charges a bucket whose amount has changed, so that it drains at the new one from then on.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db import router
from django.db.models.functions import Coalesce

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import CHARGE
from ratelimits.engine.rates import BUCKETS, DAY, Rate
from ratelimits.engine.store import store
from ratelimits.models import Account, APIKey, Membership, Override, PastTerms, Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import read_accounts
from ratelimits.policy.limits import EffectiveLimits, plan_of
from ratelimits.policy.live import policy
from ratelimits.reporting.usage.batches import Spent, kin, spent_of
from ratelimits.reporting.usage.ledger import Ledger, posting
from ratelimits.reporting.usage.ledger.rows import counter_of, place
from ratelimits.reporting.usage.recovery import checkpoints, restore
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject

_AT_ONCE = 500
_MAX_ROUNDS = 40  # then alerts get their turn
_PERS = {"account": Kind.ACCOUNT, "key": Kind.KEY, "user": Kind.USER}
_AHEAD = timedelta(minutes=1)  # so that a run comes before the quota ends
_AFTER_LOSS = 60  # seconds for which `carry_restored` also looks at the quotas that have ended
# For each kind of subject: the model that has it, the field with its id, and that with its account.
_SUBJECTS: tuple[tuple[Kind, Any, str, str], ...] = (
    (Kind.ACCOUNT, Account, "pk", "id"),
    (Kind.KEY, APIKey, "pk", "account"),
    (Kind.USER, Membership, "user", "account"),
)


def carry_use() -> None:
    """Call it once the waiting batches are stored, and before ended quotas are pruned."""
    carry_across_plans()
    _carry_subjects(_buckets_with_new_amounts() | _left_by_edits())


def carry_across_plans() -> None:
    waiting = PastTerms.objects.filter(carried=False).order_by("pk")
    for _ in range(_MAX_ROUNDS):
        if not (ended := list(waiting.values_list("pk", "account", "until")[:_AT_ONCE])):
            break
        _carry({account: until for _pk, account, until in reversed(ended)})
        waiting.filter(pk__in=[pk for pk, *_ in ended]).update(carried=True)


def carry_restored() -> None:
    """After a restore, open the heir of each quota that has a new period or algorithm.

    A restore uses the terms of a quota's last charge, and skips those that have ended. Left alone,
    the heir would miss that use, or take only what a bucket has not drained.
    """
    using, now = router.db_for_write(Quota), moment(clock.now())
    restored, limits = checkpoints.current(using), policy().current().limit_by_id
    for dumped in restored.values_list("counter", flat=True).distinct():
        was = counter_of(dumped)
        if was.limit_id in limits and _is_new_kind(limits[was.limit_id].rate, was.rate):
            rows = Quota.objects.filter(digest__in=restored.filter(counter=dumped).values("digest"))
            _carry_subjects(dict.fromkeys(rows.values_list("subject", flat=True), now))
    if Run.objects.using(using).filter(lost_at__gt=clock.now() - _AFTER_LOSS).exists():
        _carry_subjects(_left_by_edits())


def _is_new_kind(rate: Rate, was: Rate) -> bool:
    return (rate.algorithm, rate.period) != (was.algorithm, was.period)


def _left_by_edits() -> dict[str, datetime]:
    """The subjects with a quota that is ending, and whose limit is of a new kind or is gone."""
    now, limits = moment(clock.now()), policy().current().limit_by_id
    ending = Quota.objects.filter(ends_at__range=(Run.last_finished() or moment(0), now + _AHEAD))
    rows = ending.exclude(limit_id=0).values_list("subject", "limit_id", "counter", "ends_at")
    return {
        subject: min(now, ends_at - timedelta(milliseconds=1))
        for subject, pk, counter, ends_at in rows.exclude(digest=None)
        if pk not in limits or _is_new_kind(limits[pk].rate, counter_of(counter).rate)
    }


def _buckets_with_new_amounts() -> dict[str, datetime]:
    """The subjects that may have one. It drains at its old amount until it is charged."""
    now, limits = moment(clock.now()), policy().current().limit_by_id
    quotas = {pk: limit.rate for pk, limit in limits.items() if pk and limit.rate.period >= DAY}
    buckets = {pk: rate for pk, rate in quotas.items() if rate.algorithm in BUCKETS}
    if not buckets:
        return {}
    overrides = Override.objects.lasting_past(now).filter(starts_at__lte=now)
    overridden = _owners(list(overrides.values_list("account", flat=True).distinct()))
    running = Quota.objects.filter(limit_id__in=list(buckets), ends_at__gt=now).exclude(digest=None)
    return {
        subject: now
        for subject, pk, counter in running.values_list("subject", "limit_id", "counter")
        if subject in overridden or counter_of(counter).rate.amount != buckets[pk].amount
    }


def _carry_subjects(left: dict[str, datetime]) -> None:
    found: dict[int, datetime] = {}
    for kind, model, field, account in _SUBJECTS:
        for ids in chunks([Subject(subject).id for subject in left if kind.holds(subject)]):
            owned = model.objects.filter(**{f"{field}__in": ids}).values_list(field, account)
            found |= {owner: left[kind.of(pk)] for pk, owner in owned}
    for some in chunks(list(found.items()), _AT_ONCE):
        _carry(dict(some))


def _carry(changed_at: dict[int, datetime]) -> None:
    """Repeating it changes nothing."""
    with Run.lock() as using:
        spent = list(_open_quotas(using, changed_at))
        posting.post(using, spent, {})
    if spent and not any(each.owed for each in spent):  # it would put Redis's debts in doubt
        restore.repair()


def _open_quotas(using: str, changed_at: dict[int, datetime]) -> Iterator[Spent]:
    """Charges nothing to each new quota or window in Redis, and yields the same for its ledger."""
    owners, snapshot = _owners(list(changed_at)), policy().current()
    now = moment(clock.now())
    running: dict[str, dict[int | None, Quota]] = defaultdict(dict)  # at the change
    for some in chunks(list(owners)):
        for row in Quota.objects.filter(subject__in=some):
            if row.ends_at > changed_at[owners[row.subject]]:
                running[row.subject][row.digest] = row
    callers = dict(read_accounts(using, {owners[subject] for subject in running}))
    known: dict[object, EffectiveLimits] = {}
    for subject, places in running.items():
        caller = callers[owners[subject]]
        alike = (plan_of(snapshot, caller), caller.variant())
        limits = known.get(alike) or known.setdefault(alike, all_limits(snapshot, caller))
        counters = _counters_of(limits, subject)
        quotas = [counter for counter in counters if counter.is_quota]
        for counter in quotas:
            own = places.get(place(counter, subject))
            if (at := _opens_at(counter, own, changed_at[owners[subject]], now)) is None:
                continue
            whole = Budget.alone(counter, *kin(counter, counters))  # or it would replace nothing
            missed = not open_in_redis(whole, subject)
            plan = limits.plan.slug if limits.plan else ""
            spent = spent_of(counter, quotas, plan, limits.label(counter))
            yield spent._replace(subjects=[subject], units=[0], first=at, owed=missed)


def open_in_redis(budget: Budget, subject: str) -> bool:
    """It may know of calls that SQL does not yet. False if it is down."""
    try:
        store().amend(budget, subject, CHARGE, 0, 0)
    except Unavailable:
        return False
    return True


def _opens_at(quota: Counter, row: Quota | None, changed_at: datetime, now: datetime) -> int | None:
    """The Unix millisecond from which its ledger is to count for it. None if it does already."""
    at = int(changed_at.timestamp() * 1000)
    if row is None:
        return at
    if row.ends_at <= now:  # so it takes over from any that has been charged since
        return int(now.timestamp() * 1000)
    ledger = Ledger.of(row)
    if ledger.is_bucket and ledger.counter.rate.amount != quota.rate.amount:
        return max(int(now.timestamp() * 1000), ledger.latest)  # as Redis is about to
    is_same = ledger.counter.rate.algorithm is quota.rate.algorithm
    return None if is_same else max(at, ledger.latest)


def _owners(accounts: list[int]) -> dict[str, int]:
    """The account of each subject that these accounts' limits can count."""
    keys = APIKey.objects.filter(account__in=accounts)
    lineages = keys.values_list(Coalesce("lineage", "pk", output_field=APIKey._meta.pk), "account")
    members = Membership.objects.filter(account__in=accounts).values_list("user", "account")
    return {
        **{Kind.ACCOUNT.of(pk): pk for pk in accounts},
        **{Kind.KEY.of(lineage): account for lineage, account in lineages},
        **{Kind.USER.of(user): account for user, account in members},
    }


def _counters_of(limits: EffectiveLimits, subject: str) -> list[Counter]:
    pers = [per for per, kind in _PERS.items() if kind.holds(subject)]
    return [c for c in limits.budget.counters if limits.pers[c.per] in pers]
