"""Changes to one account's limits."""

from datetime import datetime
from typing import Any, Self

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator
from django.db import models
from django.db.models.signals import pre_delete
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.models import users
from ratelimits.models.base import Checked
from ratelimits.models.customers.accounts import Account
from ratelimits.models.policy.limits import Limit


class Overrides(models.QuerySet["Override"]):
    def lasting_past(self, at: datetime) -> Self:
        return self.filter(models.Q(ends_at=None) | models.Q(ends_at__gt=at))


def cascade_unless_followed(collector: Any, field: Any, overrides: Any, using: str) -> None:
    """An `on_delete`. It only chooses, since the admin also calls it to say what would go."""
    going = collector.data.get(field.related_model, ())
    followers = overrides.exclude(account__plan=models.F("limit__plan"), account__next_plan=None)
    kept = [each.pk for each in followers if each.heir() not in (None, *going)]
    models.CASCADE(collector, field, overrides.exclude(pk__in=kept), using)


class Override(Checked):
    account = models.ForeignKey(Account, models.CASCADE, "overrides", verbose_name=_("account"))
    limit = models.ForeignKey(
        Limit,
        cascade_unless_followed,
        "overrides",
        verbose_name=_("limit"),
        null=True,
        blank=True,
        help_text=_("Empty for all of the account's limits."),
    )
    amount = models.PositiveBigIntegerField(
        _("amount"),
        null=True,
        blank=True,
        validators=[MaxValueValidator(MAX_AMOUNT)],
        help_text=_("The limit's new amount. A burst grows or shrinks in step."),
    )
    percent = models.PositiveIntegerField(
        _("percent"),
        null=True,
        blank=True,
        validators=[MaxValueValidator(100_000)],
        help_text=_("Instead of an amount: 200 doubles, 50 halves."),
    )
    starts_at = models.DateTimeField(_("start"), default=timezone.now)
    ends_at = models.DateTimeField(_("end"), null=True, blank=True, help_text=_("Empty for never."))
    reason = models.CharField(_("reason"), max_length=300)
    author = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        users.set_null,
        "+",
        verbose_name=_("author"),
        null=True,
        blank=True,
    )

    objects = Overrides.as_manager()

    class Meta:
        verbose_name = _("override")
        verbose_name_plural = _("overrides")
        ordering = ("-starts_at",)

    def __str__(self) -> str:
        to = f"{self.percent}%" if self.amount is None else f"{self.amount:,}"
        return f"{self.limit or _('all limits')} → {to}"

    def heir(self) -> Limit | None:
        """The limit that it changes now, if its account has left the plan of its own."""
        if not self.limit or self.limit.plan_id in (None, self.account.plan_id):
            return None
        return next((x for x in self.account.plan.limits.all() if x.is_like(self.limit)), None)

    def clean(self) -> None:
        if (self.amount is None) == (self.percent is None):
            raise ValidationError(_("Give either an amount or a percentage."))
        if self.amount is not None and self.limit is None:
            raise ValidationError({"limit": _("Say which limit the amount is for.")})
        if self.starts_at and self.ends_at and self.ends_at <= self.starts_at:
            raise ValidationError({"ends_at": _("The end must come after the start.")})
        if self.limit and (self.limit.per in Limit.SHARED or self.limit.key_id):
            raise ValidationError({"limit": _("This limit is not one account's to change.")})
        account = getattr(self, "account", None)
        if self.limit and account and self.limit.plan_id not in (None, account.plan_id):
            # One that was granted before a change of plan can still be edited or ended.
            granted = Override.objects.filter(pk=self.pk, limit=self.limit, account=account.pk)
            if not granted.exists():
                raise ValidationError({"limit": _("This limit is not on the account's plan.")})


def reattach_overrides(instance: Limit, using: str, **kwargs: Any) -> None:
    """Before a limit is deleted, move the overrides that have followed their accounts elsewhere."""
    for override in Override.objects.using(using).filter(limit=instance).select_related("account"):
        if heir := override.heir():
            if override.amount is not None:
                amounts = (instance.parsed.amount, heir.parsed.amount)
                override.amount = followed_amount(override.amount, *amounts)
            override.limit = heir
            override.save()


def followed_amount(amount: int, granted_on: int, limit_now: int) -> int:
    """Followed to another plan, a raise never lowers and a cut never raises."""
    return (max if amount >= granted_on else min)(amount, limit_now)


pre_delete.connect(reattach_overrides, Limit)
