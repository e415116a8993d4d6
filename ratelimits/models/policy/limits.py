"""Limits, on a plan, an endpoint or a key."""

from collections.abc import Collection, Container, Iterable
from difflib import get_close_matches
from typing import Any, ClassVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, router
from django.utils.translation import gettext_lazy as _

from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.rates import BUCKETS, DAY, MAX_AMOUNT, InvalidRate, Rate
from ratelimits.models.base import Checked
from ratelimits.models.policy.endpoints import Endpoint, validate_meter
from ratelimits.models.policy.plans import Plan

MAX_DELAY = 30
MAX_LIMITS = 50


def overage_in_words(overage: int | None) -> str:
    if overage is None:
        return str(_("then overage with no cap"))
    return _("then up to %(units)s as overage") % {"units": f"{overage:,}"}


class LimitManager(models.Manager["Limit"]):
    def site_wide(self) -> "models.QuerySet[Limit]":
        """All but the caps on single keys, of which there may be very many."""
        return self.filter(key=None)

    def on_keys(self, lineages: Collection[int]) -> "models.QuerySet[Limit]":
        """The caps on any key in these chains of rotations."""
        keys = self.model._meta.get_field("key").related_model._base_manager
        chains = keys.filter(models.Q(pk__in=lineages) | models.Q(lineage__in=lineages))
        return self.filter(key__in=chains.values("pk"))

    def get_by_natural_key(self, *key: str) -> "Limit":
        slug, _colon, key_id = key[0].partition(":")
        rows = self.filter(plan__slug=slug or None, endpoint__match=key[1] or None)
        rows = rows.filter(key=int(key_id) if key_id else None)
        for limit in rows.select_related("plan", "endpoint"):
            if limit.natural_key() == key:
                return limit
        raise Limit.DoesNotExist(f"No limit has the natural key {key}.")


class Limit(Checked):
    class Algorithm(models.TextChoices):
        TOKEN_BUCKET = "token_bucket", _("Token bucket")
        FIXED_WINDOW = "fixed_window", _("Fixed window")
        SLIDING_WINDOW = "sliding_window", _("Sliding window")
        SLIDING_LOG = "sliding_log", _("Sliding log")
        LEAKY_BUCKET = "leaky_bucket", _("Leaky bucket")

    class Per(models.TextChoices):
        ACCOUNT = "account", _("per account")
        KEY = "key", _("per key")
        USER = "user", _("per user")
        IP = "ip", _("per address")
        EVERYONE = "everyone", _("shared by everyone")
        NAME = "name", _("per account named")

    SHARED = (Per.EVERYONE, Per.NAME)  # no account's calendar or overrides apply to these

    plan = models.ForeignKey(
        Plan,
        models.CASCADE,
        "limits",
        verbose_name=_("plan"),
        null=True,
        blank=True,
        help_text=_("Empty for every plan."),
    )
    endpoint = models.ForeignKey(
        Endpoint,
        models.CASCADE,
        "limits",
        verbose_name=_("endpoint"),
        null=True,
        blank=True,
        help_text=_("Empty for every endpoint."),
    )
    key = models.ForeignKey(
        "ratelimits.APIKey",
        models.CASCADE,
        "limits",
        verbose_name=_("key"),
        null=True,
        blank=True,
        help_text=_("Makes this a cap on one key, inside its account's plan."),
    )
    rate = models.CharField(
        _("rate"), max_length=80, help_text=_('Such as "200/minute", "5/15m" or "3 concurrent".')
    )
    burst = models.PositiveBigIntegerField(
        _("burst"), null=True, blank=True, help_text=_("A bucket's whole capacity.")
    )
    algorithm = models.CharField(
        _("algorithm"),
        max_length=20,
        choices=Algorithm,
        blank=True,
        help_text=_(
            "Empty for a token bucket if there is a burst, the calendar for a day or a month, "
            "and otherwise a sliding window."
        ),
    )
    per = models.CharField(_("per"), max_length=10, choices=Per, default=Per.ACCOUNT)
    meter = models.CharField(
        _("meter"),
        max_length=40,
        default=COST,
        validators=[validate_meter],
        help_text=_('"cost", "requests", or a name that your code charges, such as "tokens".'),
    )
    label = models.CharField(
        _("label"),
        max_length=100,
        blank=True,
        db_default="",
        default="",
        help_text=_("Counts only the charges with this label, such as a model's name."),
    )
    overage = models.PositiveBigIntegerField(
        _("overage"),
        null=True,
        blank=True,
        db_default=0,
        default=0,
        validators=[MaxValueValidator(MAX_AMOUNT)],
        help_text=_("Units served past a quota, to be billed. 0 for none, and empty for no cap."),
    )
    shadow = models.BooleanField(
        _("shadow"), default=False, help_text=_("Counts and records, but never refuses.")
    )
    max_delay = models.FloatField(
        _("max delay"),
        default=0,
        validators=[MinValueValidator(0), MaxValueValidator(MAX_DELAY)],
        help_text=_("Seconds that a request may be held instead of refused."),
    )

    # Of a cap on a key: whether the account's managers may change it.
    set_by_customer = models.BooleanField(
        _("set by the customer"), default=False, db_default=False, editable=False
    )

    objects: ClassVar[LimitManager] = LimitManager()

    # Ids of limits that are edited or deleted along with this one, so that their stored values
    # cannot clash with it. Whoever sets this sees to it that their new values are checked.
    saved_with: Container[int] = ()

    class Meta:
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        ordering = ("pk",)

    def __str__(self) -> str:
        try:
            rate = self.parsed
        except InvalidRate:
            return self.rate
        noun = {COST: "", REQUESTS: str(_("requests"))}.get(self.meter, self.meter)
        words = [rate.in_words(f"{noun} ({self.label})" if self.label else noun)]
        if self.overage != 0:
            words.append(overage_in_words(self.overage))
        if self.per != self.Per.ACCOUNT:
            words.append(self.get_per_display())
        if self.max_delay:
            words.append(_("held for up to %(seconds)g s") % {"seconds": self.max_delay})
        if self.shadow:
            words.append(str(_("in shadow")))
        return ", ".join(words)

    @property
    def parsed(self) -> Rate:
        return Rate.parse(self.rate, self.burst, self.algorithm)

    @property
    def place(self) -> str:
        """Its plan and its endpoint, or its key, in words."""
        if self.key:
            return str(self.key)
        plan = str(self.plan or _("every plan"))
        return f"{plan}, {self.endpoint}" if self.endpoint else plan

    @property
    def account_id(self) -> int | None:
        """Whose key it caps. None also while `loaddata` has yet to load that key."""
        key = getattr(self, "key", None)
        return key.account_id if key else None

    @property
    def identity(self) -> tuple[str, ...]:
        """What tells this limit from the others on its plan and endpoint: not its amount."""
        try:
            rate = self.parsed
        except InvalidRate:  # written past save()
            return (self.rate,)
        mode = "shadow" if self.shadow else "customer" if self.set_by_customer else "live"
        label = [self.label] if self.label else []
        return rate.window, rate.algorithm.value, str(self.per), self.meter, mode, *label

    def is_like(self, other: "Limit") -> bool:
        """Whether an override of one of them applies to the other, after a change of plan."""
        try:
            return what_it_counts(self, self.parsed) == what_it_counts(other, other.parsed)
        except InvalidRate:  # written past save()
            return False

    def natural_key(self) -> tuple[str, ...]:
        where = self.endpoint.natural_key() if self.endpoint else ("", "")
        owner = f":{self.key_id}" if self.key_id else self.plan.slug if self.plan else ""
        return (owner, *where, *self.identity)

    natural_key.dependencies = ["ratelimits.plan", "ratelimits.endpoint", "ratelimits.apikey"]  # type: ignore[attr-defined]

    def save(self, *args: Any, by_customer: bool = False, **kwargs: Any) -> None:
        """A customer's cap becomes the staff's once anyone else has saved it."""
        if self.set_by_customer != by_customer and kwargs.get("update_fields"):
            kwargs["update_fields"] = [*kwargs["update_fields"], "set_by_customer"]
        self.set_by_customer = by_customer
        self.full_clean()
        limits = Limit.objects.db_manager(kwargs.get("using") or router.db_for_write(Limit))
        if self.key:
            siblings = limits.on_keys([self.key.lineage or self.key.pk])
        else:
            siblings = limits.filter(plan=self.plan, endpoint=self.endpoint, key=None)
        self.check_among(self._staying(siblings))
        if self._is_account_quota:  # a plan's quota and one for every plan count the same calls
            on_meter = limits.filter(meter=self.meter, endpoint=None, key=None)
            self._check_overage_among(self._staying(on_meter.filter(plan__isnull=bool(self.plan))))
        models.Model.save(self, *args, **kwargs)

    def _staying(self, stored: Iterable["Limit"]) -> list["Limit"]:
        return [other for other in stored if other != self and other.pk not in self.saved_with]

    def clean_fields(self, exclude: Any = None) -> None:
        self.meter = (self.meter or "").strip().lower()
        self.algorithm, self.label = self.algorithm or "", (self.label or "").strip()
        if self.key_id and self.per == self.Per.ACCOUNT:  # the default
            self.per = self.Per.KEY
        super().clean_fields(exclude)

    def check_alone(self) -> None:
        super().check_alone()
        self._check_counting()

    def clean(self) -> None:
        if self.rate:
            self._check_counting()
        if self.per == self.Per.NAME and not (self.endpoint and self.endpoint.name_field):
            raise ValidationError({"per": _("This needs an endpoint with an account name field.")})

    def _check_counting(self) -> None:
        try:
            rate = self.parsed
        except InvalidRate as error:
            raise ValidationError({"rate": str(error)}) from None
        for meant in get_close_matches(self.meter, (COST, REQUESTS), cutoff=0.87):
            if self.meter != meant and REQUESTS not in self.meter:
                message = _('Nothing is counted as "%(meter)s". Did you mean "%(meant)s"?')
                raise ValidationError({"meter": message % {"meter": self.meter, "meant": meant}})
        if not rate.period and self.meter not in (COST, REQUESTS):
            raise ValidationError({"meter": _("A concurrency limit counts requests.")})
        if self.key_id and (self.plan_id or self.endpoint_id or self.per != self.Per.KEY):
            raise ValidationError(_("A cap on a key counts per key, and has no plan or endpoint."))
        if self.label and self.meter in (COST, REQUESTS):
            message = _('A label needs a meter that your code charges, such as "tokens".')
            raise ValidationError({"label": message})
        if self.overage != 0 and (rate.period < DAY or self.per != self.Per.ACCOUNT):
            message = _("Overage needs a quota per account, of a day or longer. Enter 0 for none.")
            raise ValidationError({"overage": message})
        if self.overage != 0 and self.endpoint:
            message = _(
                "Overage is billed by meter, so it needs a quota on all endpoints. "
                "To bill this endpoint apart, charge it to a meter of its own."
            )
            raise ValidationError({"overage": message})
        if self.overage != 0 and rate.algorithm in BUCKETS:
            message = _(
                "A bucket has no period to count overage in. Choose a window or a log, with no "
                "burst, and pace calls with a second limit."
            )
            raise ValidationError({"overage": message})
        if self.max_delay != self.max_delay:
            raise ValidationError({"max_delay": _("Enter a number.")})

    def check_among(self, siblings: Iterable["Limit"]) -> None:
        """Refuse a limit that would count the same thing as one of `siblings`."""
        others = [other for other in siblings if other is not self and other != self]
        if len(others) >= MAX_LIMITS:
            raise ValidationError(_("A plan, an endpoint or a key can have at most 50 limits."))
        for other in others:
            if other.identity == self.identity:
                message = _('"%(other)s" already counts the same thing. Edit that limit instead.')
                raise ValidationError(message % {"other": other})
        self._check_overage_among(others)

    def _check_overage_among(self, others: Iterable["Limit"]) -> None:
        """A meter is billed by one quota, or else by one on each label."""
        for other in others if self._is_account_quota else ():
            if other.meter != self.meter or not other._is_account_quota:
                continue
            narrower = max(self, other, key=lambda limit: limit.label)
            if self.label == other.label and self.overage != 0 and other.overage != 0:
                message = _(
                    '"%(other)s" (%(place)s) has overage on the same units, and a unit can be '
                    "billed past only one quota. Set the overage of one of them to 0."
                )
            elif bool(self.label) != bool(other.label) and narrower.overage != 0:
                message = _(
                    'With "%(other)s" (%(place)s), one label would have overage inside a quota on '
                    "its whole meter, which cannot be billed exactly. Put the overage on the whole "
                    "meter, or charge that label to a meter of its own."
                )
            else:
                continue
            raise ValidationError(message % {"other": other, "place": other.place})

    @property
    def _is_account_quota(self) -> bool:
        try:
            is_quota = self.parsed.period >= DAY and not self.shadow
        except InvalidRate:  # written past save()
            return False
        return is_quota and self.per == self.Per.ACCOUNT and not self.endpoint


def what_it_counts(limit: Any, rate: Rate) -> tuple[object, ...]:
    """Of a row, or of a snapshot's copy of one. Its amount and its plan are no part of this."""
    return rate.window, limit.meter, limit.label, limit.per, limit.endpoint_id, limit.shadow
