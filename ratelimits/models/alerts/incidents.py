"""Alerts: each is one incident, from when it is noticed until it is over."""

import uuid

from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.alerts.rules import AlertRule, Kind


class AlertQuerySet(models.QuerySet["Alert"]):
    def unresolved(self) -> "AlertQuerySet":
        return self.filter(live=True).exclude(state=Alert.State.RESOLVED)


class Alert(models.Model):
    """Its state is changed only by ratelimits.reporting.alerts.states."""

    Kind = Kind

    class State(models.TextChoices):
        OPEN = "open", _("Open")
        ACKNOWLEDGED = "acknowledged", _("Acknowledged")
        SNOOZED = "snoozed", _("Snoozed")
        RESOLVED = "resolved", _("Resolved")

    class News(models.TextChoices):
        """What is yet to be told of it."""

        NEW = "new"
        AGAIN = "again"  # new, but the same thing was an alert within the last day
        WORSE = "worse"
        STILL = "still"
        OVER = "over"

    rule = models.ForeignKey(
        AlertRule, models.SET_NULL, "alerts", verbose_name=_("rule"), null=True, blank=True
    )
    kind = models.CharField(_("kind"), max_length=10, choices=Kind, default=Kind.CHRONIC)
    state = models.CharField(_("state"), max_length=12, choices=State, default=State.OPEN)
    subject = models.CharField(max_length=100, blank=True, db_index=True)  # as in the history
    title = models.CharField(_("alert"), max_length=300)
    details = models.JSONField(default=list, blank=True)  # pairs of a label and its text
    figures = models.JSONField(default=dict, db_default={}, blank=True)  # the same, for programs
    # A digest of what it is about. `live` is true until that stops, even if staff resolve the
    # alert first, and then null. Nulls never collide, so a topic has one live alert at most.
    topic = models.CharField(max_length=40, default=uuid.uuid4)
    live = models.BooleanField(null=True, default=True, db_index=True)
    # A quota is used up, or an outage has closely followed another.
    escalated = models.BooleanField(default=False)
    news = models.CharField(max_length=5, choices=News, blank=True, db_index=True, editable=False)
    since = models.DateTimeField(_("since"), null=True, blank=True)  # if before it was noticed
    opened_at = models.DateTimeField(_("opened"), default=timezone.now, db_index=True)
    seen_at = models.DateTimeField(_("last seen"), default=timezone.now)
    first_told_at = models.DateTimeField(null=True, blank=True)  # if it was NEW
    told_at = models.DateTimeField(null=True, blank=True)
    snoozed_until = models.DateTimeField(_("snoozed until"), null=True, blank=True)
    resolved_at = models.DateTimeField(_("resolved"), null=True, blank=True, db_index=True)
    handled_by = models.CharField(_("handled by"), max_length=150, blank=True)

    objects = AlertQuerySet.as_manager()

    class Meta:
        verbose_name = _("alert")
        verbose_name_plural = _("alerts")
        ordering = ("-opened_at", "-pk")
        default_permissions = ("view", "change", "delete")
        indexes = (models.Index(fields=("rule", "subject"), name="ratelimits_alert_about"),)
        constraints = (
            models.UniqueConstraint(fields=("topic", "live"), name="ratelimits_one_live_alert"),
        )

    def __str__(self) -> str:
        return self.title
