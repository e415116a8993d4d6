"""Deleting history that is older than its retention."""

from datetime import timedelta

from django.db.models import Q

from ratelimits.engine import clock
from ratelimits.engine.rates import DAY
from ratelimits.engine.store import store
from ratelimits.models import (
    Change,
    Claim,
    Excess,
    Hold,
    MeterTotal,
    MeterUsage,
    PastWindow,
    Quota,
    Receipt,
    Refusal,
    Run,
    Sender,
    Traffic,
    Usage,
)
from ratelimits.models.history import moment
from ratelimits.reporting.usage.recovery import checkpoints
from ratelimits.subjects import Kind

AT_ONCE = 50_000  # rows of one table and span, rounded up to a whole slice; the rest can wait
_QUOTAS_KEPT = timedelta(days=7)  # after their window has ended; an account's last as Excess does
_BANS_KEPT = timedelta(days=35)  # clients cause these; the changes that staff make stay for good
_RECEIPTS_KEPT = timedelta(days=35)
_LABELS_KEPT = timedelta(days=100)  # unused; then another label can have its place
_SENDERS_KEPT = timedelta(days=7)  # longer than a batch can wait in Redis


def prune() -> None:
    now = clock.now()
    with Run.lock():
        for model in (Traffic, Usage, Refusal, MeterUsage):
            for span, kept in model.KEPT.items():
                ended = moment(now - kept.total_seconds() - span)
                old = model.objects.filter(span=span, start__lte=ended)
                if last := old.order_by("start").values_list("start", flat=True)[AT_ONCE:][:1]:
                    old = old.filter(start__lte=last[0])
                old.delete()
        billable_from = moment(now) - Excess.KEPT
        may_bill = Q(subject__range=Kind.ACCOUNT.stored_range, ends_at__gte=billable_from)
        Quota.objects.filter(ends_at__lt=moment(now) - _QUOTAS_KEPT).exclude(may_bill).delete()
        PastWindow.objects.filter(ends__lt=billable_from.timestamp() * 1000).delete()
        Excess.objects.filter(start__lt=billable_from).delete()
        Change.objects.filter(kind="ban", at__lt=moment(now) - _BANS_KEPT).delete()
        Receipt.objects.filter(at__lt=moment(now) - _RECEIPTS_KEPT).delete()
        forgotten = Hold.objects.filter(at__lt=(now - _RECEIPTS_KEPT.total_seconds()) * 1000)
        Claim.objects.filter(hold__in=forgotten.values("digest")).delete()
        forgotten.delete()
        checkpoints.prune()
        MeterTotal.objects.filter(seen_at__lt=moment(now) - _LABELS_KEPT).delete()
        if store().is_down:  # batches may come again after it
            Sender.objects.filter(seen_at__lt=moment(now - DAY)).update(seen_at=moment(now))
        Sender.objects.filter(seen_at__lt=moment(now) - _SENDERS_KEPT).delete()
