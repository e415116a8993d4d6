"""The outbox."""

import uuid

from django.core.serializers.json import DjangoJSONEncoder
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.alerts.incidents import Alert


class Delivery(models.Model):
    """One message for one recipient. It is written whole, and waits here until it has been sent."""

    class State(models.TextChoices):
        WAITING = "waiting", _("Waiting")
        SENDING = "sending", _("Sending")
        SENT = "sent", _("Sent")
        FAILED = "failed", _("Failed")
        CANCELLED = "cancelled", _("Cancelled")

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    alerts = models.ManyToManyField(Alert, "deliveries", blank=True)
    channel = models.CharField(_("channel"), max_length=30)  # its kind
    # The AlertChannel, as plain values so that the record outlives it. None is for the settings.
    destination_id = models.PositiveBigIntegerField(null=True, blank=True)
    destination_name = models.CharField(max_length=100, blank=True, default="", db_default="")
    # One, or none where the channel is the recipient. Mail sent by 0.1.0 has one on each line.
    recipients = models.TextField(_("recipients"), blank=True)
    for_staff = models.BooleanField(default=True)
    title = models.CharField(_("title"), max_length=400)
    body = models.TextField(_("message"))
    link = models.TextField(_("link"), blank=True)
    # The message for programs: a type such as "alert.opened", and its data.
    event = models.CharField(_("event"), max_length=50, blank=True, default="", db_default="")
    data = models.JSONField(default=dict, db_default={}, blank=True, encoder=DjangoJSONEncoder)
    state = models.CharField(
        _("state"), max_length=9, choices=State, default=State.WAITING, db_index=True
    )
    attempts = models.PositiveIntegerField(_("attempts"), default=0)
    error = models.CharField(_("last error"), max_length=300, blank=True)
    created_at = models.DateTimeField(_("queued"), default=timezone.now, db_index=True)
    due_at = models.DateTimeField(_("next attempt"), default=timezone.now)
    sent_at = models.DateTimeField(_("sent"), null=True, blank=True, db_index=True)

    class Meta:
        verbose_name = _("delivery")
        verbose_name_plural = _("deliveries")
        ordering = ("-created_at",)
        default_permissions = ("view", "change", "delete")

    def __str__(self) -> str:
        return f"{self.to}: {self.title}"

    @property
    def to(self) -> str:
        named = ", ".join(self.recipients.splitlines())
        return named or self.destination_name or self.channel.capitalize()
