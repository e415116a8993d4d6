"""Alert channels: the places that staff have set up for messages to go to."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.models.base import ByName, Checked

MAX_RECIPIENTS = 50
MAX_TYPED = 5000
_NAMED = re.compile(r'(?:"[^"]*" *|(?<![^\s,;])[^\n,;<>@"]*)<([^<>]*)>')  # a name, then <address>


def read_emails(given: str | Iterable[str]) -> list[str]:
    """Addresses from a list, or as pasted from a mail program: `Ops <ops@example.com>; ...`."""
    text = given if isinstance(given, str) else "\n".join(given)
    if len(text) > MAX_TYPED:
        raise ValidationError(_("A list of addresses can have at most 5000 characters."))
    text = _NAMED.sub(r" \1 ", text)
    emails: dict[str, str] = {}
    for entry in re.findall(r"[^\s,;\ufeff\u200b]+", text):
        email = entry.removeprefix("mailto:")
        try:
            validate_email(email)
        except ValidationError:
            message = _('"%(entry)s" is not an email address, such as ops@example.com.')
            raise ValidationError(message % {"entry": entry[:60]}) from None
        emails.setdefault(email.lower(), email)
    if len(emails) > MAX_RECIPIENTS:
        raise ValidationError(_("There can be at most 50 addresses."))
    return list(emails.values())


class AlertChannel(Checked):
    """What each kind needs is checked in ratelimits.reporting.alerts.sending.recipients."""

    secret_fields = ("url", "secret")

    name = models.CharField(_("name"), max_length=100, unique=True)
    kind = models.CharField(_("kind"), max_length=30)
    enabled = models.BooleanField(_("enabled"), default=True)
    is_default = models.BooleanField(
        _("a default recipient"),
        default=False,
        help_text=_("It also gets the outages and expiring keys that no rule covers."),
    )
    customer_events = models.BooleanField(
        _("gets customers' events"),
        db_default=False,
        default=False,
        help_text=_("80% and 100% of a quota, credits that run low, and overage that starts."),
    )
    recipients = models.TextField(_("recipients"), blank=True, max_length=MAX_TYPED)
    url = models.CharField(_("URL"), max_length=2000, blank=True, serialize=False)
    secret = models.CharField(_("secret"), max_length=500, blank=True, serialize=False)

    objects: ClassVar[ByName[Self]] = ByName()

    class Meta:
        verbose_name = _("alert channel")
        verbose_name_plural = _("alert channels")
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    @sensitive_variables()
    def save(self, *args: Any, **kwargs: Any) -> None:
        super().save(*args, **kwargs)

    def natural_key(self) -> tuple[str]:
        return (self.name,)


@receiver(models.signals.pre_save, sender=AlertChannel)
def _keep_secrets(instance: AlertChannel, raw: bool, using: str, **kwargs: Any) -> None:
    """A dump holds no secrets, so loading one over a channel leaves those that it has."""
    if raw and not (instance.url or instance.secret):
        same = AlertChannel.objects.using(using).filter(name=instance.name, kind=instance.kind)
        if stored := same.first():
            instance.url, instance.secret = stored.url, stored.secret
