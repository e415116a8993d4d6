"""Alert rules, the alerts that they open, and the outbox."""

import re
import uuid
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, validate_email
from django.db import models, router
from django.dispatch import receiver
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.base import Checked
from ratelimits.models.plans import Plan

M = TypeVar("M", bound=models.Model)
MAX_RECIPIENTS = 50
MAX_TYPED = 5000
MINUTES_IN_A_YEAR = 525_600
_NAMED = re.compile(r'(?:"[^"]*" *|(?<![^\s,;])[^\n,;<>@"]*)<([^<>]*)>')  # a name, then <address>


class Kind(models.TextChoices):
    CHRONIC = "chronic", _("Chronic throttling")
    QUOTA = "quota", _("Quota running out")
    SURGE = "surge", _("Surge of refusals")
    KEY = "key", _("Expiring key")
    OUTAGE = "outage", _("Redis outage")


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


def _number(name: Any, default: int | None, least: int, most: int, help_text: Any) -> Any:
    return models.PositiveIntegerField(
        name,
        default=default,
        null=default is None,
        blank=default is None,
        validators=[MinValueValidator(least), MaxValueValidator(most)],
        help_text=help_text,
    )


class AlertRuleManager(models.Manager["AlertRule"]):
    def get_by_natural_key(self, name: str) -> "AlertRule":
        return self.get(name=name)


class AlertRule(Checked):
    Kind = Kind

    name = models.CharField(_("name"), max_length=100, unique=True)
    kind = models.CharField(_("kind"), max_length=10, choices=Kind, default=Kind.CHRONIC)
    enabled = models.BooleanField(_("enabled"), default=True)
    plans = models.ManyToManyField(
        Plan,
        "alert_rules",
        verbose_name=_("plans"),
        blank=True,
        help_text=_("Choose none to watch every plan."),
    )
    refusals = _number(_("refusals"), 100, 1, 10**9, _("At least this many."))
    active_minutes = _number(
        _("active minutes"), 5, 1, 1440, _("Spread over at least this many different minutes.")
    )
    window_minutes = _number(_("window minutes"), 15, 1, 1440, _("Within the last so many."))
    refused_percent = _number(
        _("share refused (%)"), 25, 1, 100, _("A minute counts if this much of it was refused.")
    )
    quota_percent = _number(
        _("warn at (%)"),
        80,
        1,
        100,
        _("Of a daily or monthly quota. Another message follows at 100%."),
    )
    days_before = _number(_("days before"), 14, 1, 365, _("How long before a key in use expires."))
    cooldown_minutes = _number(
        _("cooldown minutes"),
        60,
        0,
        MINUTES_IN_A_YEAR,
        _("If it starts again this soon after it was resolved, no new message is sent."),
    )
    remind_minutes = _number(
        _("remind every (minutes)"),
        None,
        5,
        MINUTES_IN_A_YEAR,
        _("Until the alert is acknowledged, snoozed or resolved. Empty for never."),
    )
    send_email = models.BooleanField(_("send email"), default=True)
    emails = models.TextField(
        _("email addresses"),
        blank=True,
        max_length=MAX_TYPED,
        help_text=_("Empty for the site's default recipients."),
    )
    send_slack = models.BooleanField(_("send to Slack"), default=True)
    tell_contact = models.BooleanField(
        _("email the account's contact"),
        default=False,
        help_text=_("They get a message of their own, with no link to the admin."),
    )

    objects: ClassVar[AlertRuleManager] = AlertRuleManager()

    class Meta:
        verbose_name = _("alert rule")
        verbose_name_plural = _("alert rules")
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    def natural_key(self) -> tuple[str]:
        return (self.name,)

    natural_key.dependencies = ["ratelimits.plan"]  # type: ignore[attr-defined]

    def clean_fields(self, exclude: Any = None) -> None:
        if "emails" not in (exclude or ()):
            try:
                self.emails = ", ".join(read_emails(self.emails))
            except ValidationError as error:
                raise ValidationError({"emails": error}) from None
        super().clean_fields(exclude)

    def clean(self) -> None:
        active, window = self.active_minutes, self.window_minutes
        counted = isinstance(active, int) and isinstance(window, int)
        if self.kind in (Kind.CHRONIC, Kind.SURGE) and counted and active > window:
            message = _("This cannot be more than the window, or the rule would never match.")
            raise ValidationError({"active_minutes": message})
        if self.tell_contact and self.kind != Kind.QUOTA:
            raise ValidationError({"kind": _("Only a quota rule can email an account's contact.")})
        others = AlertRule.objects.filter(kind=Kind.OUTAGE).exclude(pk=self.pk)
        if self.kind == Kind.OUTAGE and others.exists():
            raise ValidationError({"kind": _("There is an outage rule already. Edit that one.")})


class OnPrimary(models.Manager[M]):
    """Never reads a replica: acting on a stale row would send a message twice."""

    def get_queryset(self) -> Any:
        return super().get_queryset().using(self._db or router.db_for_write(self.model))


class AlertQuerySet(models.QuerySet["Alert"]):
    def unresolved(self) -> "AlertQuerySet":
        return self.filter(live=True).exclude(state=Alert.State.RESOLVED)


AlertManager = OnPrimary.from_queryset(AlertQuerySet)


class Alert(models.Model):
    Kind = Kind

    class State(models.TextChoices):
        OPEN = "open", _("Open")
        ACKNOWLEDGED = "acknowledged", _("Acknowledged")
        SNOOZED = "snoozed", _("Snoozed")
        RESOLVED = "resolved", _("Resolved")

    class News(models.TextChoices):
        NEW = "new"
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
    # A digest of what it is about. `live` is true until that stops, even if staff resolve the
    # alert first, and then null. Nulls never collide, so a topic has one live alert at most.
    topic = models.CharField(max_length=40, default=uuid.uuid4)
    live = models.BooleanField(null=True, default=True, db_index=True)
    # A quota is used up, or an outage has closely followed another.
    escalated = models.BooleanField(default=False)
    news = models.CharField(max_length=5, choices=News, blank=True, db_index=True)  # yet to tell
    since = models.DateTimeField(_("since"), null=True, blank=True)  # if before it was noticed
    opened_at = models.DateTimeField(_("opened"), default=timezone.now, db_index=True)
    seen_at = models.DateTimeField(_("last seen"), default=timezone.now)
    told_at = models.DateTimeField(null=True, blank=True)
    snoozed_until = models.DateTimeField(_("snoozed until"), null=True, blank=True)
    resolved_at = models.DateTimeField(_("resolved"), null=True, blank=True, db_index=True)
    handled_by = models.CharField(_("handled by"), max_length=150, blank=True)

    objects = AlertManager()

    class Meta:
        verbose_name = _("alert")
        verbose_name_plural = _("alerts")
        ordering = ("-opened_at", "-pk")
        default_permissions = ("view", "change", "delete")
        constraints = (
            models.UniqueConstraint(fields=("topic", "live"), name="ratelimits_one_live_alert"),
        )

    def __str__(self) -> str:
        return self.title


class Delivery(models.Model):
    """One message on one channel. It is written whole, and waits here until it has been sent."""

    class Channel(models.TextChoices):
        EMAIL = "email", _("Email")
        SLACK = "slack", _("Slack")

    class State(models.TextChoices):
        WAITING = "waiting", _("Waiting")
        SENDING = "sending", _("Sending")
        SENT = "sent", _("Sent")
        FAILED = "failed", _("Failed")

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    alerts = models.ManyToManyField(Alert, "deliveries", blank=True)
    channel = models.CharField(_("channel"), max_length=5, choices=Channel)
    recipients = models.TextField(_("recipients"), blank=True)  # one on each line
    for_staff = models.BooleanField(default=True)
    title = models.CharField(_("title"), max_length=400)
    body = models.TextField(_("message"))
    link = models.TextField(_("link"), blank=True)
    state = models.CharField(
        _("state"), max_length=7, choices=State, default=State.WAITING, db_index=True
    )
    attempts = models.PositiveIntegerField(_("attempts"), default=0)
    error = models.CharField(_("last error"), max_length=300, blank=True)
    created_at = models.DateTimeField(_("queued"), default=timezone.now, db_index=True)
    due_at = models.DateTimeField(_("next attempt"), default=timezone.now)
    sent_at = models.DateTimeField(_("sent"), null=True, blank=True)

    objects: ClassVar[OnPrimary[Self]] = OnPrimary()

    class Meta:
        verbose_name = _("delivery")
        verbose_name_plural = _("deliveries")
        ordering = ("-created_at",)
        default_permissions = ("view", "change", "delete")

    def __str__(self) -> str:
        return f"{self.get_channel_display()}: {self.title}"

    @property
    def to(self) -> str:
        return ", ".join(self.recipients.splitlines()) or self.get_channel_display()


@receiver(models.signals.pre_delete, sender=Plan)
def _note_rules(instance: Any, using: str, **kwargs: Any) -> None:
    instance._rules = list(
        AlertRule.objects.using(using).filter(plans=instance).values_list("pk", flat=True)
    )


@receiver(models.signals.post_delete, sender=Plan)
def _disable_rules(instance: Any, using: str, **kwargs: Any) -> None:
    """A rule with no plans watches them all, which is not what its author asked for."""
    AlertRule.objects.using(using).filter(pk__in=instance._rules, plans=None).update(enabled=False)
