"""Statements: what an account used in one billing period, and what paid for it."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimits.models.customers.accounts import Account, Terms
from ratelimits.models.history import moment


@dataclass
class Line:
    """One meter. `used` is always `included` + `from_credits` + `overage`."""

    used: int = 0
    from_credits: int = 0
    overage: int = 0
    late: int = 0  # of `used`: served in an earlier period, and reported after that had closed
    by_label: dict[str, int] = field(default_factory=dict)
    by_plan: dict[str, int] = field(default_factory=dict)  # by slug

    @property
    def included(self) -> int:
        return self.used - self.from_credits - self.overage


class Lines(dict[str, Line]):
    """By meter. One that was not used reads as zeros."""

    def __missing__(self, meter: str) -> Line:
        return Line()


class Statement(models.Model):
    """An open one's row only marks the period. `account.statement()` gives it with its figures."""

    # It outlives the account, so it has copies of what identifies that.
    account = models.ForeignKey(
        Account, models.SET_NULL, "statements", verbose_name=_("account"), null=True
    )
    subject = models.CharField(max_length=100)
    slug = models.CharField(_("slug"), max_length=100)
    name = models.CharField(_("account"), max_length=200)
    external_id = models.CharField(_("external id"), max_length=200, blank=True)
    starts_at = models.DateTimeField(_("start"))
    ends_at = models.DateTimeField(_("end"))
    closed = models.BooleanField(_("closed"), default=False)
    # When the periodic run next has work on it: closing it, or then sending `statement_closed`.
    due_at = models.DateTimeField(null=True, db_index=True)
    stored_terms = models.JSONField(default=list)  # each a Terms, with Unix times
    stored_lines = models.JSONField(default=dict)  # each a Line's fields, by meter

    class Meta:
        verbose_name = _("statement")
        verbose_name_plural = _("statements")
        ordering = ("-starts_at", "name")
        default_permissions = ("view",)
        constraints = (
            models.UniqueConstraint(
                fields=("subject", "starts_at"), name="ratelimits_statement_once"
            ),
        )
        indexes = (models.Index(fields=("ends_at",), name="ratelimits_statement_end"),)

    def __str__(self) -> str:
        return f"{self.name}, {self.period}"

    def save(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A statement cannot be edited. The periodic run writes them.")

    @property
    def lines(self) -> Lines:
        return Lines((meter, Line(**line)) for meter, line in sorted(self.stored_lines.items()))

    @property
    def terms(self) -> list[Terms]:
        """Each plan, billing day and time zone that the account had in the period, in order."""
        return [Terms(moment(start), moment(end), *rest) for start, end, *rest in self.stored_terms]

    @property
    def period(self) -> str:
        """Its first and last day, in the account's time zone."""
        zones = [ZoneInfo(terms.time_zone) for terms in self.terms] or [ZoneInfo("UTC")]
        first, last = self.starts_at, self.ends_at - timedelta(seconds=1)
        return f"{_day(first, zones[0])} \u2013 {_day(last, zones[-1])}"


def _day(at: datetime, zone: ZoneInfo) -> str:
    return at.astimezone(zone).date().isoformat()


class Excess(models.Model):
    """Of an account's units in a quarter hour, those past its quota. Booked as MeterUsage is."""

    KEPT = timedelta(days=400)

    start = models.DateTimeField()
    subject = models.CharField(max_length=100)
    meter = models.CharField(max_length=40)
    from_credits = models.PositiveBigIntegerField(default=0)
    overage = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(
                fields=("subject", "start", "meter"), name="ratelimits_excess_once"
            ),
        )
        indexes = (models.Index(fields=("start",), name="ratelimits_excess_start"),)
