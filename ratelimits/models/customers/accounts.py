"""Accounts, and the plans that they have had."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, router
from django.dispatch import Signal
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.base import Checked
from ratelimits.models.changes import acting
from ratelimits.models.history import now
from ratelimits.models.policy.plans import Plan
from ratelimits.models.writing import writing
from ratelimits.subjects import Kind, Subject

if TYPE_CHECKING:
    from ratelimits.models.billing.statements import Statement
    from ratelimits.reporting.billing.accounts import LimitUsage

_TERMS = ("plan", "billing_day", "time_zone")
moving_in_bulk = Signal()  # sent before `accounts` are moved to `plan`


class Terms(NamedTuple):
    """What an account was on for a stretch of time. `plan_id` is None if the plan is gone."""

    starts_at: datetime
    ends_at: datetime
    plan_id: int | None
    plan_name: str
    billing_day: int
    time_zone: str


class Accounts(models.QuerySet["Account"]):
    def get_by_natural_key(self, slug: str) -> "Account":
        return self.get(slug=slug)

    def change_plan(self, plan: Plan) -> int:
        """Move them all in bulk. History and Changes record it, but there is no `post_save`."""
        with writing(self.db):
            self.store_scheduled()
            moving = self.exclude(plan=plan)
            moving.end_terms(now())
            moving_in_bulk.send(Account, accounts=moving, plan=plan)
            return moving.update(plan=plan)

    def store_scheduled(self) -> None:
        """Write the changes of plan whose time has come. They apply on time without this."""
        due = self.filter(next_plan_at__lte=now())
        with writing(self.db):
            if due.end_terms():
                due.update(plan=models.F("next_plan"), next_plan=None, next_plan_at=None)

    def end_terms(self, at: datetime | None = None) -> int:
        """Lock the accounts, and note that their terms end `at` this time, or as scheduled."""
        locked = self.order_by().select_for_update()
        rows = list(locked.values_list("pk", "next_plan_at", *_TERMS))
        names = dict(Plan.objects.using(self.db).values_list("pk", "name")) if rows else {}
        past = (
            PastTerms(
                account_id=pk,
                until=at or scheduled,
                plan_id=plan,
                plan_name=names[plan],
                billing_day=day,
                time_zone=zone,
            )
            for pk, scheduled, plan, day, zone in rows
        )
        return len(PastTerms.objects.using(self.db).bulk_create(past, batch_size=2000))


class Account(Checked):
    slug = models.SlugField(_("slug"), max_length=100, unique=True)
    name = models.CharField(_("name"), max_length=200)
    external_id = models.CharField(
        _("external id"),
        max_length=200,
        unique=True,
        null=True,
        blank=True,
        help_text=_("Its id in another system, such as your billing provider's."),
    )
    plan = models.ForeignKey(Plan, models.PROTECT, "accounts", verbose_name=_("plan"))
    next_plan = models.ForeignKey(
        Plan, models.PROTECT, "next_accounts", verbose_name=_("next plan"), null=True, blank=True
    )
    next_plan_at = models.DateTimeField(_("next plan starts"), null=True, blank=True, db_index=True)
    members = models.ManyToManyField(
        settings.AUTH_USER_MODEL, "ratelimits_accounts", through="Membership", blank=True
    )
    suspended = models.BooleanField(
        _("suspended"), default=False, help_text=_("Refuses its keys and its members' calls.")
    )
    contact_email = models.EmailField(
        _("contact email"), blank=True, help_text=_("For notices about its quotas and credits.")
    )
    billing_day = models.PositiveSmallIntegerField(
        _("billing day"),
        default=1,
        validators=[MinValueValidator(1), MaxValueValidator(31)],
        help_text=_("Monthly quotas start again on this day, or on a shorter month's last."),
    )
    time_zone = models.CharField(
        _("time zone"),
        max_length=64,
        default="UTC",
        help_text=_("Daily and monthly quotas start again at midnight here, such as Europe/Paris."),
    )

    objects = Accounts.as_manager()

    terms_changed = False  # whether the latest `save()` changed its plan, billing day or time zone

    class Meta:
        verbose_name = _("account")
        verbose_name_plural = _("accounts")
        ordering = ("name",)
        indexes = (models.Index(fields=("name",), name="ratelimits_account_name"),)

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        using = kwargs.get("using") or router.db_for_write(Account, instance=self)
        stored = Account.objects.using(using).filter(pk=self.pk)
        with writing(using):
            if self.pk:
                stored.store_scheduled()
                self._follow_schedule()
                saved = kwargs.get("update_fields") or _TERMS
                self.clean()  # so that a new spelling of its time zone is no change
                names = {self._meta.get_field(name).name for name in saved}.intersection(_TERMS)
                terms = {name: self.serializable_value(name) for name in names}
                self.terms_changed = bool(terms and stored.exclude(**terms).end_terms(now()))
            super().save(*args, **kwargs)

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        """A scheduled plan is the account's `plan` from its time on, before any row is written."""
        account = super().from_db(*args, **kwargs)
        if (at := vars(account).get("next_plan_at")) and at <= now():
            account.plan_id = account.next_plan_id or account.plan_id
            account.next_plan = account.next_plan_at = None
        return account

    def _follow_schedule(self) -> None:
        """For an instance that was read before the time came. A plan set on it since then wins."""
        if self.next_plan and self.next_plan_at and self.next_plan_at <= now():
            left = self.past_terms.filter(until=self.next_plan_at).first()
            if left is None or left.plan_id == self.plan_id:
                self.plan = self.next_plan
            self.next_plan = self.next_plan_at = None

    def change_plan(self, plan: Plan, at: datetime | None = None, by: Any = None) -> None:
        """Move to `plan` now, or at a later time. Either replaces a change that was scheduled."""
        if not isinstance(plan, Plan):
            raise TypeError(f"change_plan() takes a Plan, not {plan!r}.")
        if at is not None and timezone.is_aware(at) != settings.USE_TZ:
            raise ValueError(f"`at` must {'have a' if settings.USE_TZ else 'have no'} time zone.")
        with acting(by):
            if at is not None and at > now():
                self.next_plan, self.next_plan_at = plan, at
                self.save(update_fields=["next_plan", "next_plan_at"])
            else:
                self.plan, self.next_plan, self.next_plan_at = plan, None, None
                self.save(update_fields=["plan", "next_plan", "next_plan_at"])

    def terms(self, starts_at: datetime, ends_at: datetime) -> list[Terms]:
        """Each stretch of this time with one plan, billing day and time zone, in order."""
        row = Account.objects.filter(pk=self.pk)
        calendar = ("billing_day", "time_zone")
        scheduled, *current = row.values_list("next_plan_at", "plan", "plan__name", *calendar).get()
        past = self.past_terms.filter(until__gt=starts_at).order_by("until", "pk")
        stretches = [*past.values_list("until", "plan", "plan_name", *calendar)]
        stretches.append((scheduled or ends_at, *current))
        if scheduled:
            stretches.append(
                (ends_at, *row.values_list("next_plan", "next_plan__name", *calendar)[0])
            )
        found = []
        for until, *terms in stretches:
            if (until := min(until, ends_at)) > starts_at:
                found.append(Terms(starts_at, until, *terms))
                starts_at = until
        return found

    def usage(self) -> "list[LimitUsage]":
        """What is in use of each of its limits right now. Raises Unavailable."""
        from ratelimits.reporting.billing import accounts

        return accounts.usage(self)

    def reset(self, meter: str | None = None) -> None:
        """Forget what it has used of its limits, or of one meter's. Raises Unavailable."""
        from ratelimits.reporting.billing import accounts

        accounts.reset(self, meter)

    def statement(self, at: datetime | None = None) -> "Statement":
        """That of the billing period which is running now, or was at this time."""
        from ratelimits.reporting.billing import statements

        return statements.of_account(self, at)

    def natural_key(self) -> tuple[str]:
        return (self.slug,)

    @property
    def subject(self) -> Subject:
        """What its counters and history are kept under."""
        return Kind.ACCOUNT.of(self.pk)

    def check_alone(self) -> None:
        super().check_alone()
        self.clean()

    def clean(self) -> None:
        self.external_id = (self.external_id or "").strip() or None
        if (self.next_plan_id is None) != (self.next_plan_at is None):
            raise ValidationError(_("Give both the next plan and when it starts, or neither."))
        typed = (self.time_zone or "").strip().replace(" ", "_")
        try:
            self.time_zone = ZoneInfo(typed).key
        except (KeyError, ValueError, OSError):
            known = {name.lower(): name for name in available_timezones()}
            if typed.lower() not in known:
                message = _("Give a time zone's name, such as UTC or America/New_York.")
                raise ValidationError({"time_zone": message}) from None
            self.time_zone = known[typed.lower()]


class PastTerms(models.Model):
    """What an account was on until one of these changed. Read it with `Account.terms`."""

    account = models.ForeignKey(Account, models.CASCADE, "past_terms")
    until = models.DateTimeField()
    plan = models.ForeignKey(Plan, models.SET_NULL, "+", null=True)
    plan_name = models.CharField(max_length=100)
    billing_day = models.PositiveSmallIntegerField()
    time_zone = models.CharField(max_length=64)
    # Whether the quotas that came next have taken over what was spent.
    carried = models.BooleanField(default=False, db_index=True)

    class Meta:
        verbose_name = _("past plan")
        verbose_name_plural = _("past plans")
        default_permissions = ()
