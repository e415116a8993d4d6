"""Finding the clients whose terms have changed, so that their new quotas take over their use.

A month takes over a day's use when it is first charged. With no call, the periodic run charges it,
as it does a bucket whose amount has changed, so that it drains at the new one from then on.
"""

import json
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

from django.db import router
from django.db.models.functions import Coalesce

from ratelimits import models
from ratelimits.engine import clock
from ratelimits.engine.rates import BUCKETS, DAY, Rate
from ratelimits.models import APIKey, Membership, Override, PastTerms, Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.live import policy
from ratelimits.policy.snapshot import Limit
from ratelimits.reporting.usage.ledger.rows import counter_of
from ratelimits.reporting.usage.opening import open_quotas
from ratelimits.reporting.usage.recovery import checkpoints
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind

_AT_ONCE = 500  # changes of plan
_MAX_ROUNDS = 40  # then alerts get their turn
_AHEAD = timedelta(minutes=1)  # so that a run comes before the quota ends
_AFTER_LOSS = 60  # seconds for which `carry_restored` also looks at the quotas that have ended


def carry_use() -> None:
    """Call it once the waiting batches are stored, and before ended quotas are pruned."""
    carry_across_plans()
    open_quotas(_buckets_with_new_amounts() | _ending_on_old_terms())
    _carry_across_edits()


def carry_across_plans() -> None:
    waiting = PastTerms.objects.filter(carried=False).order_by("pk")
    for _ in range(_MAX_ROUNDS):
        if not (ended := list(waiting.values_list("pk", "account", "until")[:_AT_ONCE])):
            break
        changed_at = {account: until for _pk, account, until in reversed(ended)}
        open_quotas({who: changed_at[account] for who, account in _owners(changed_at).items()})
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
        if was.limit_id in limits and _kind(limits[was.limit_id].rate) != _kind(was.rate):
            rows = Quota.objects.filter(digest__in=restored.filter(counter=dumped).values("digest"))
            open_quotas(dict.fromkeys(rows.values_list("subject", flat=True), now))
    if Run.objects.using(using).filter(lost_at__gt=clock.now() - _AFTER_LOSS).exists():
        open_quotas(_ending_on_old_terms())


def _kind(rate: Rate) -> str:
    """What an edit changes if the quota needs an heir."""
    return f"{rate.period} {rate.algorithm.value}"


def _quota_limits() -> dict[int, Limit]:
    limits = policy().current().limit_by_id
    return {pk: limit for pk, limit in limits.items() if pk and limit.rate.period >= DAY}


def _carry_across_edits() -> None:
    """Open the quotas that have been added, or given a new kind, since the last run."""
    quotas, runs = _quota_limits(), Run.objects.using(router.db_for_write(Run))
    kinds = {str(pk): _kind(limit.rate) for pk, limit in quotas.items()}
    stored = runs.values_list("quota_kinds", flat=True).first()
    before = json.loads(stored) if stored else kinds
    if new := [limit for pk, limit in quotas.items() if before.get(str(pk)) != kinds[str(pk)]]:
        gone = [int(pk) for pk in before.keys() - kinds.keys()]
        sources = [pk for pk, old in quotas.items() if any(_may_inherit(x, old) for x in new)]
        open_quotas(_users_of(gone + sources, 2 * max(limit.rate.period for limit in new)))
    if not stored or before != kinds:
        runs.update(quota_kinds=json.dumps(kinds))


def _may_inherit(new: Limit, old: Limit) -> bool:
    """A limit with no plan is on every plan."""
    share_a_plan = new.plan_id == old.plan_id or None in (new.plan_id, old.plan_id)
    return share_a_plan and new.meter == old.meter


def _users_of(limit_ids: list[int], within: int) -> dict[str, datetime]:
    """The subjects for whom one of these limits has counted anything in so many seconds."""
    now, subjects = clock.now(), list[str]()
    for some in chunks(limit_ids):
        recent = Quota.objects.filter(limit_id__in=some, ends_at__gt=moment(now - within))
        subjects += recent.values_list("subject", flat=True)
    return dict.fromkeys(subjects, moment(now))


def _ending_on_old_terms() -> dict[str, datetime]:
    """The subjects with a quota that is ending, and whose limit is of a new kind or is gone.

    `_carry_across_edits` misses a key's caps, and the calls that were on their way to SQL.
    """
    now, since = moment(clock.now()), Run.last_finished() or moment(0)
    ending = Quota.objects.filter(ends_at__range=(since, now + _AHEAD)).exclude(limit_id=0)
    rows = ending.exclude(digest=None).values_list("subject", "limit_id", "counter", "ends_at")
    kinds = _kinds_of({pk for _, pk, *_ in rows})
    return {
        subject: min(now, ends_at - timedelta(milliseconds=1))
        for subject, pk, counter, ends_at in rows
        if kinds.get(pk) != _kind(counter_of(counter).rate)
    }


def _kinds_of(limit_ids: set[int]) -> Mapping[int | None, str]:
    """Keys' caps are not in the policy, so those are read."""
    limits = list(policy().current().limit_by_id.values())
    for some in chunks(list(limit_ids - {limit.id for limit in limits})):
        limits += filter(None, map(Limit.of, models.Limit.objects.filter(pk__in=some)))
    return {limit.id: _kind(limit.rate) for limit in limits}


def _buckets_with_new_amounts() -> dict[str, datetime]:
    """The subjects that may have one. It drains at its old amount until it is charged."""
    buckets = {pk: x.rate for pk, x in _quota_limits().items() if x.rate.algorithm in BUCKETS}
    if not buckets:
        return {}
    now = moment(clock.now())
    overrides = Override.objects.lasting_past(now).filter(starts_at__lte=now)
    overridden = _owners(list(overrides.values_list("account", flat=True).distinct()))
    running = Quota.objects.filter(limit_id__in=list(buckets), ends_at__gt=now).exclude(digest=None)
    return {
        subject: now
        for subject, pk, counter in running.values_list("subject", "limit_id", "counter")
        if (was := counter_of(counter).rate).period == buckets[pk].period  # or it is replaced
        and (subject in overridden or was.amount != buckets[pk].amount)
    }


def _owners(accounts: Collection[int]) -> dict[str, int]:
    """The account of each subject that these accounts' limits can count."""
    keys = APIKey.objects.filter(account__in=accounts)
    lineages = keys.values_list(Coalesce("lineage", "pk", output_field=APIKey._meta.pk), "account")
    members = Membership.objects.filter(account__in=accounts).values_list("user", "account")
    return {
        **{Kind.ACCOUNT.of(pk): pk for pk in accounts},
        **{Kind.KEY.of(lineage): account for lineage, account in lineages},
        **{Kind.USER.of(user): account for user, account in members},
    }
