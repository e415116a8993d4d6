"""Why an alert might not reach anyone, in words for staff."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.models import AlertChannel, AlertRule, Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts.channels import kinds
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.sending import recipients
from ratelimits.reporting.alerts.sending.delivery import UNSENT
from ratelimits.reporting.alerts.wording import line

_LATE = timedelta(minutes=5)
_FAILURES_SHOWN_FOR = timedelta(days=7)


def problems() -> list[str]:
    return unheard() + _undelivered()


def unheard() -> list[str]:
    """The problems that are in the set-up."""
    return [*_of_rules(), *_of_channels()]


def _of_rules() -> Iterator[str]:
    rules = list(AlertRule.objects.filter(enabled=True).prefetch_related("channels"))
    if not rules:
        yield _("No alert rule is enabled, so nobody is told when a client is throttled.")
    need_defaults = {AlertRule.Kind.OUTAGE, AlertRule.Kind.KEY} - {rule.kind for rule in rules}
    if need_defaults and not recipients.of_rule(None):
        yield _(
            'Alerts have no default recipient. Set RATELIMITS["ALERT_EMAILS"], '
            'RATELIMITS["SLACK_SECRET_URL"] or ADMINS, or make a channel a default recipient.'
        )
    for rule in rules:
        meant_to_tell = rule.send_email or rule.send_slack or rule.channels.all()
        if meant_to_tell and not recipients.of_rule(rule):
            yield _('The alert rule "%(name)s" has no recipient.') % {"name": line(rule)}


def _of_channels() -> Iterator[str]:
    for channel in AlertChannel.objects.filter(enabled=True):
        name = {"name": line(channel)}
        if channel.kind not in kinds():
            yield _('The alert channel "%(name)s" is of a kind that is not installed.') % name
        elif recipients.missing(channel):
            yield _('The alert channel "%(name)s" is not filled in.') % name


def _undelivered() -> list[str]:
    # A customer's address may well bounce, and whoever sent a test has seen how it fared.
    found, ours = [], Delivery.objects.filter(for_staff=True).exclude(event=Event.TEST)
    late = ours.filter(UNSENT, ~Q(error="") | Q(created_at__lt=now() - _LATE))
    if count := late.count():
        words = ngettext(
            "%(count)d alert message is undelivered.",
            "%(count)d alert messages are undelivered.",
            count,
        )
        found.append(f"{words % {'count': count}} {_last_error(late)}".strip())
    failed = ours.filter(state=Delivery.State.FAILED, due_at__gt=now() - _FAILURES_SHOWN_FOR)
    if count := failed.count():
        words = ngettext(
            "%(count)d alert message has failed.", "%(count)d alert messages have failed.", count
        )
        found.append(f"{words % {'count': count}} {_last_error(failed)}")
    return found


def _last_error(deliveries: QuerySet[Delivery]) -> str:
    last = deliveries.exclude(error="").defer("body", "data").first()
    return _("To %(to)s: %(error)s") % {"to": line(last.to), "error": last.error} if last else ""
