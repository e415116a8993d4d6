"""Prepaid units."""

from typing import Any, Self

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import IntegrityError, models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.engine import clock
from ratelimits.engine.counters import COST
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.models.base import Checked
from ratelimits.models.customers.accounts import Account
from ratelimits.models.history import now
from ratelimits.models.policy.endpoints import validate_meter
from ratelimits.models.writing import writing

MAX_CREDITS = 100  # unspent, of one account: every decision reads them


class Credits(models.QuerySet["Credit"]):
    def unspent(self) -> Self:
        """Those that have units left, and have not expired."""
        lasting = models.Q(expires_at=None) | models.Q(expires_at__gt=now())
        return self.filter(lasting, spent__lt=models.F("units"))

    def create(self, **fields: Any) -> Any:
        """The same grant under the same reference returns the first, so a retry is safe."""
        try:
            with writing(self.db):
                return super().create(**fields)
        except (ValidationError, IntegrityError):
            again = Credit(**fields)
            again.clean_fields()
            first = again.namesake()
            if first and first.units == again.units:
                return first
            raise


class Credit(Checked):
    account = models.ForeignKey(Account, models.CASCADE, "credits", verbose_name=_("account"))
    meter = models.CharField(
        _("meter"),
        max_length=40,
        default=COST,
        validators=[validate_meter],
        help_text=_('That of the quota which it adds to, such as "cost" or "tokens".'),
    )
    units = models.PositiveBigIntegerField(
        _("units"), validators=[MinValueValidator(1), MaxValueValidator(MAX_AMOUNT)]
    )
    reference = models.CharField(
        _("reference"),
        max_length=200,
        null=True,
        blank=True,
        help_text=_("Such as an order's number. It counts once for an account and meter."),
    )
    expires_at = models.DateTimeField(
        _("expires"), null=True, blank=True, help_text=_("Empty for never.")
    )
    granted_at = models.DateTimeField(_("granted"), default=timezone.now, editable=False)
    # As of the latest periodic run, which alone writes it.
    spent = models.PositiveBigIntegerField(_("spent"), default=0, editable=False)

    objects = Credits.as_manager()

    class Meta:
        verbose_name = _("credit")
        verbose_name_plural = _("credits")
        ordering = ("-pk",)
        constraints = (
            models.UniqueConstraint(
                fields=("account", "meter", "reference"),
                name="ratelimits_credit_once",
                violation_error_message=_("The account already has a credit with this reference."),
            ),
        )

    def __str__(self) -> str:
        noun = _("units") if self.meter == COST else self.meter
        return f"{self.units or 0:,} {noun}" + (f" ({self.reference})" if self.reference else "")

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self._state.adding and self.pk and kwargs.get("update_fields") is None:
            fields = self._meta.concrete_fields
            kwargs["update_fields"] = [f.name for f in fields if f.editable and not f.primary_key]
        super().save(*args, **kwargs)

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at.timestamp() <= clock.now()

    @property
    def remaining(self) -> int:
        return 0 if self.has_expired else max(self.units - self.spent, 0)

    def namesake(self) -> "Credit | None":
        """Another of its account and meter that has its reference."""
        others = Credit.objects.filter(account=self.account_id, meter=self.meter).exclude(
            pk=self.pk
        )
        return others.filter(reference=self.reference).first() if self.reference else None

    def clean_fields(self, exclude: Any = None) -> None:
        self.meter = (self.meter or "").strip().lower()
        self.reference = None if self.reference is None else str(self.reference).strip() or None
        if isinstance(self.units, float) and self.units % 1:
            raise ValidationError({"units": _("Enter a whole number.")})
        super().clean_fields(exclude)

    def clean(self) -> None:
        if self.account_id is None:
            return
        if first := self.namesake():
            message = _("This reference has been used already, for %(credit)s.")
            raise ValidationError({"reference": message % {"credit": first}})
        stored = Credit.objects.filter(pk=self.pk).values_list("account", "meter").first()
        if stored and stored != (self.account_id, self.meter):
            raise ValidationError(_("A credit stays with its account and meter. Grant a new one."))
        others = Credit.objects.filter(account=self.account_id).unspent()
        if not stored and others.count() >= MAX_CREDITS:
            raise ValidationError(_("An account can have at most 100 unspent credits."))
