"""Whom a rule reaches, and where each of them is."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils.translation import gettext as _

from ratelimits.conf import conf
from ratelimits.models import AlertChannel, AlertRule, Delivery
from ratelimits.reporting.alerts.channels import Destination, Undelivered, kinds, network
from ratelimits.reporting.alerts.events import Event

EMAIL, SLACK = "email", "slack"
FIELDS = ("recipients", "url", "secret")  # those of a channel that depend on its kind


class Recipient(NamedTuple):
    """The fields of a Delivery that say whom it is for."""

    channel: str
    recipients: str = ""
    destination_id: int | None = None
    destination_name: str = ""
    for_staff: bool = True

    def __str__(self) -> str:
        return Delivery(**self._asdict()).to

    @property
    def follows_alerts(self) -> bool:
        return self.channel in kinds() and kinds()[self.channel].follows_alerts


def default_emails() -> list[str]:
    """ADMINS holds (name, address) pairs up to Django 5.2, and addresses from Django 6."""
    given = conf().ALERT_EMAILS or settings.ADMINS
    return [str(entry[1] if isinstance(entry, list | tuple) else entry) for entry in given]


def of_rule(rule: AlertRule | None) -> list[Recipient]:
    """The staff whom a rule's alerts reach. With no rule, the default recipients."""
    channels = rule.channels.all() if rule else AlertChannel.objects.filter(is_default=True)
    rule, found = rule or AlertRule(), []
    if rule.send_email:
        # Not validated again: a bad address from a fixture fails its own delivery, and no other.
        emails = re.findall(r"[^\s,;]+", rule.emails) or default_emails()
        found += [Recipient(EMAIL, email) for email in emails]
    if rule.send_slack and conf().SLACK_SECRET_URL:
        found.append(Recipient(SLACK))
    found += [each for channel in channels if channel.enabled for each in of_channel(channel)]
    return _once(found)


def of_channel(channel: AlertChannel) -> list[Recipient]:
    named = [name.strip() for name in re.split(r"[,\n]", channel.recipients) if name.strip()]
    return [Recipient(channel.kind, name, channel.pk, channel.name) for name in named or [""]]


def _once(found: Iterable[Recipient]) -> list[Recipient]:
    """An email address that is listed twice gets one message."""
    first: dict[object, Recipient] = {}
    for each in found:
        first.setdefault(each.recipients.lower() if each.channel == EMAIL else each, each)
    return list(first.values())


def locate(delivery: Delivery) -> Destination:
    """Secrets are read only now, so that a delivery holds none. Raises Undelivered."""
    if delivery.destination_id is not None:
        return _in_the_admin(delivery)
    if delivery.channel != SLACK:
        return Destination(delivery.recipients)
    if url := conf().SLACK_SECRET_URL:
        return Destination(url=url, trusted=True)
    raise Undelivered(_("SLACK_SECRET_URL is not set in the process that sends alerts."))


def _in_the_admin(delivery: Delivery) -> Destination:
    channel = AlertChannel.objects.filter(pk=delivery.destination_id or 0).first()
    if channel is None:
        raise Undelivered(_("Its channel has been deleted."), permanent=True)
    if not (channel.enabled or delivery.event == Event.TEST):
        raise Undelivered(_("Its channel is disabled."), permanent=True)
    if missing(channel):
        raise Undelivered(_("Its channel is not filled in."), permanent=True)
    return Destination(delivery.recipients, channel.url, channel.secret)


def missing(channel: AlertChannel) -> list[str]:
    """The fields that its kind needs and it lacks, as one loaded from a dump does."""
    kind = kinds()[channel.kind]
    return [name for name in kind.fields if not (getattr(channel, name) or name in kind.optional)]


def clean(channel: AlertChannel) -> None:
    """Tidy what was typed, or raise a ValidationError that names the field and quotes no secret."""
    kind = kinds().get(channel.kind)
    if kind is None:
        words = _("Choose one of these: %(kinds)s.") % {"kinds": ", ".join(kinds())}
        raise ValidationError({"kind": words})
    for name in FIELDS:
        setattr(channel, name, getattr(channel, name).strip() if name in kind.fields else "")
    try:
        channel.recipients = ", ".join(kind.read_recipients(channel.recipients))
    except ValidationError as error:
        raise ValidationError({"recipients": error}) from None
    if lacking := missing(channel):
        raise ValidationError(dict.fromkeys(lacking, _("This kind of channel needs this.")))
    if channel.url:
        network.check_url(channel.url)
    kind.check(Destination(channel.recipients, channel.url, channel.secret))


@receiver(pre_save, sender=AlertChannel)
def _refuse_what_cannot_work(instance: AlertChannel, raw: bool, **kwargs: Any) -> None:
    """Here and not in the model, which knows nothing of the kinds. Any can be switched off."""
    if not raw and (instance.enabled or instance.pk is None):
        clean(instance)
