"""When rules are checked: on each periodic run, and at once when a quota is edited."""

import logging
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.signals import post_save

from ratelimits.models import Alert, Change, Delivery, Limit, Quota, history
from ratelimits.reporting.alerts import detectors, incidents, outage, problems
from ratelimits.reporting.alerts.sending import outbox
from ratelimits.reporting.alerts.wording import site_language
from ratelimits.reporting.notices import notices
from ratelimits.subjects import Kind

KEPT = timedelta(days=90)
_PRUNED = 2000  # rows of each table in one run


def evaluate() -> None:
    """Open and resolve alerts, and queue their messages for `delivery.deliver()`."""
    now = history.now()
    with site_language():
        watched = Alert.objects.exclude(kind=Alert.Kind.OUTAGE)
        incidents.follow(detectors.findings(now), watched, now)
    outage.end_if_abandoned()
    incidents.remind(Alert.objects.all(), now)
    outbox.announce(outbox.unhurried(now), now)
    for problem in problems.unheard():
        notices().log(logging.WARNING, "%s", problem)
    _prune(Alert.objects.filter(live=None, resolved_at__lt=now - KEPT))
    _prune(Delivery.objects.filter(created_at__lt=now - KEPT))


def follow_edits() -> None:
    """A quota that staff raise or reset loses its alert at once, and not on the next run.

    Call this after `audit.connect()`, so that an edited limit is in force by the time it is read.
    """
    post_save.connect(_limit_saved, Limit)
    post_save.connect(_change_recorded, Change)


def _limit_saved(instance: Limit, created: bool, using: str, **kwargs: Any) -> None:
    if not created:
        users = Quota.objects.filter(limit_id=instance.pk).values("subject")
        transaction.on_commit(lambda: _recheck_quotas(Q(subject__in=users)), using, robust=True)


def _change_recorded(instance: Change, using: str, raw: bool, **kwargs: Any) -> None:
    if instance.kind in ("account", "override") and instance.account_id and not raw:
        account = Q(subject=Kind.ACCOUNT.of(instance.account_id))
        transaction.on_commit(lambda: _recheck_quotas(account), using, robust=True)


def _recheck_quotas(touched: Q) -> None:
    alerts = Alert.objects.filter(kind=Alert.Kind.QUOTA, live=True)
    if subjects := set(alerts.filter(touched).values_list("subject", flat=True)):
        now, watched = history.now(), alerts.filter(subject__in=subjects)
        with site_language():
            incidents.follow(detectors.quota_findings(now, subjects), watched, now)


def _prune(old: QuerySet[Any]) -> None:
    old.filter(pk__in=list(old.values_list("pk", flat=True)[:_PRUNED])).delete()
