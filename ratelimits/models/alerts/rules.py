"""Alert rules: what to watch for, and whom to tell."""

from typing import Any, ClassVar, Self

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimits.models.alerts.channels import MAX_TYPED, AlertChannel, read_emails
from ratelimits.models.base import ByName, Checked
from ratelimits.models.policy.plans import Plan

MINUTES_IN_A_YEAR = 525_600


class Kind(models.TextChoices):
    CHRONIC = "chronic", _("Chronic throttling")
    QUOTA = "quota", _("Quota running out")
    SURGE = "surge", _("Surge of refusals")
    KEY = "key", _("Expiring key")
    OUTAGE = "outage", _("Redis outage")


def _number(name: Any, default: int | None, least: int, most: int, help_text: Any) -> Any:
    return models.PositiveIntegerField(
        name,
        default=default,
        null=default is None,
        blank=default is None,
        validators=[MinValueValidator(least), MaxValueValidator(most)],
        help_text=help_text,
    )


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
        _("If it starts again this soon after it was resolved, email and chat stay quiet."),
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
    channels = models.ManyToManyField(
        AlertChannel,
        "rules",
        verbose_name=_("channels"),
        blank=True,
        help_text=_("Those that have been added under Alert channels."),
    )
    tell_contact = models.BooleanField(
        _("email the account's contact"),
        default=False,
        help_text=_("They get a message of their own, with no link to the admin."),
    )

    objects: ClassVar[ByName[Self]] = ByName()

    class Meta:
        verbose_name = _("alert rule")
        verbose_name_plural = _("alert rules")
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    def natural_key(self) -> tuple[str]:
        return (self.name,)

    natural_key.dependencies = ["ratelimits.plan", "ratelimits.alertchannel"]  # type: ignore[attr-defined]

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


@receiver(models.signals.pre_delete, sender=Plan)
def _note_rules(instance: Any, using: str, **kwargs: Any) -> None:
    instance._rules = list(
        AlertRule.objects.using(using).filter(plans=instance).values_list("pk", flat=True)
    )


@receiver(models.signals.post_delete, sender=Plan)
def _disable_rules(instance: Any, using: str, **kwargs: Any) -> None:
    """A rule with no plans watches them all, which is not what its author asked for."""
    AlertRule.objects.using(using).filter(pk__in=instance._rules, plans=None).update(enabled=False)
