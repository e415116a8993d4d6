"""Finding the clients whose terms have changed, so that their new quotas take over their use.

A month takes over a day's use when it is first charged. With no call, the periodic run charges it,
as it does a bucket whose amount has changed, so that it drains at the new one from then on.
"""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db import router

from ratelimits import models
from ratelimits.engine import clock
from ratelimits.engine.rates import BUCKETS, DAY, Rate
from ratelimits.models import Override, PastTerms, Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.live import policy
from ratelimits.policy.snapshot import Limit
from ratelimits.reporting.usage.ledger.rows import counter_of
from ratelimits.reporting.usage.opening import open_quotas
from ratelimits.reporting.usage.owners import subjects_of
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
        open_quotas({who: changed_at[account] for who, account in subjects_of(changed_at).items()})
        waiting.filter(pk__in=[pk for pk, *_ in ended]).update(carried=True)


def carry_restored() -> None:
    """After a restore, open each quota that has been given a new period or algorithm.

    A restore uses the terms of a quota's last charge, and skips those that have ended. Left alone,
    the new one would miss that use, or take only what a bucket has not drained.
    """
    using, now = router.db_for_write(Quota), moment(clock.now())
    restored, limits = checkpoints.current(using), policy().current().limit_by_id
    for dumped in restored.values_list("counter", flat=True).distinct():
        was = counter_of(dumped)
        if was.limit_id in limits and _method(limits[was.limit_id].rate) != _method(was.rate):
            rows = Quota.objects.filter(digest__in=restored.filter(counter=dumped).values("digest"))
            open_quotas(dict.fromkeys(rows.values_list("subject", flat=True), now))
    if Run.objects.using(using).filter(lost_at__gt=clock.now() - _AFTER_LOSS).exists():
        open_quotas(_ending_on_old_terms())


def _method(rate: Rate) -> str:
    """How it counts. An edit of this, unlike one of the amount, makes a new quota."""
    return f"{rate.period} {rate.algorithm.value}"


def _quota_limits() -> dict[int, Limit]:
    limits = policy().current().limit_by_id.items()
    return {pk: x for pk, x in limits if pk and x.rate.period >= DAY and not x.shadow}


def _carry_across_edits() -> None:
    """Open the quotas that have been added, or given a new method, since the last run."""
    quotas, runs = _quota_limits(), Run.objects.using(router.db_for_write(Run))
    methods = {str(pk): _method(limit.rate) for pk, limit in quotas.items()}
    stored = runs.values_list("quota_methods", flat=True).first()
    before = json.loads(stored) if stored else methods  # the first run knows of no edit
    if new := [limit for pk, limit in quotas.items() if before.get(str(pk)) != methods[str(pk)]]:
        gone = [int(pk) for pk in before.keys() - methods.keys()]
        sources = [pk for pk, old in quotas.items() if any(_may_inherit(x, old) for x in new)]
        longest = max(limit.rate.period for limit in new)  # a calendar's window can be longer still
        open_quotas(_counted_by(gone + sources, within=2 * longest))
    if not stored or before != methods:
        runs.update(quota_methods=json.dumps(methods))


def _may_inherit(new: Limit, old: Limit) -> bool:
    """A limit with no plan is on every plan."""
    share_a_plan = new.plan_id == old.plan_id or None in (new.plan_id, old.plan_id)
    return share_a_plan and new.meter == old.meter


def _counted_by(limit_ids: list[int], within: int) -> dict[str, datetime]:
    """The subjects for whom one of these limits has counted anything in so many seconds."""
    now, subjects = clock.now(), list[str]()
    for some in chunks(limit_ids):
        recent = Quota.objects.filter(limit_id__in=some, ends_at__gt=moment(now - within))
        subjects += recent.values_list("subject", flat=True)
    return dict.fromkeys(subjects, moment(now))


def _ending_on_old_terms() -> dict[str, datetime]:
    """The subjects with a quota that is ending, and whose limit has a new method or is gone.

    `_carry_across_edits` misses a key's caps, and the calls that were on their way to SQL.
    """
    now, since = moment(clock.now()), Run.last_finished() or moment(0)
    ending = Quota.objects.filter(ends_at__range=(since, now + _AHEAD)).exclude(limit_id=0)
    rows = ending.exclude(digest=None).values_list("subject", "limit_id", "counter", "ends_at")
    methods = _methods_of({pk for _, pk, *_ in rows})
    return {
        subject: min(now, ends_at - timedelta(milliseconds=1))
        for subject, pk, counter, ends_at in rows
        if methods.get(pk) != _method(counter_of(counter).rate)
    }


def _methods_of(limit_ids: set[int]) -> Mapping[int | None, str]:
    """Keys' caps are not in the policy, so those are read."""
    limits = list(policy().current().limit_by_id.values())
    for some in chunks(list(limit_ids - {limit.id for limit in limits})):
        limits += filter(None, map(Limit.of, models.Limit.objects.filter(pk__in=some)))
    return {limit.id: _method(limit.rate) for limit in limits}


def _buckets_with_new_amounts() -> dict[str, datetime]:
    """The subjects that may have one. It drains at its old amount until it is charged.

    A tenant's waits for its next call, since it may have left the plan that was cut.
    """
    buckets = {pk: x.rate for pk, x in _quota_limits().items() if x.rate.algorithm in BUCKETS}
    if not buckets:
        return {}
    now = moment(clock.now())
    overrides = Override.objects.lasting_past(now).filter(starts_at__lte=now)
    overridden = subjects_of(list(overrides.values_list("account", flat=True).distinct()))
    running = Quota.objects.filter(limit_id__in=list(buckets), ends_at__gt=now).exclude(digest=None)
    return {
        subject: now
        for subject, pk, counter in running.values_list("subject", "limit_id", "counter")
        if (was := counter_of(counter).rate).period == buckets[pk].period
        and not Kind.TENANT.holds(subject)
        and (subject in overridden or was.amount != buckets[pk].amount)
    }
