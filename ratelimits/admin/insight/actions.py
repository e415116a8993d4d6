"""What support can do for a client: reset the budget, grant a temporary raise, change plan."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, ClassVar

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.customers.moves import Move
from ratelimits.admin.editing.actions import Action
from ratelimits.admin.editing.pages import may
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.rates import DAY, HOUR, WEEK, InvalidRate, Rate
from ratelimits.models import Account, Limit, Override, history
from ratelimits.models.changes import Edit
from ratelimits.policy import audit, callers
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.live import policy
from ratelimits.policy.values import in_words
from ratelimits.reporting.usage import quotas
from ratelimits.reporting.usage.reports.clients import Client, Count, readings


class ClientAction(Action):
    needs: ClassVar[str] = "change_account"  # the permission

    def __init__(self, model_admin: Any, request: HttpRequest, client: Client) -> None:
        account = client.own_account
        rows = Account.objects.filter(pk=account.pk) if account else Account.objects.none()
        super().__init__(model_admin, request, rows, account)
        self.client = client

    @classmethod
    def applies(cls, client: Client) -> bool:
        return client.own_account is not None

    @property
    def subject(self) -> str:
        return self.client.name

    @property
    def back(self) -> str:
        return self.admin.url("client", self.client.subject)

    def only_accounts(self) -> list[int]:
        return [self.row.pk] if self.row else []

    def response(self) -> HttpResponse:
        if self.row:
            self.admin.log_change(self.request, self.row, self.outcome())
        return super().response()


class Reset(ClientAction):
    title = button = _("Reset the budget")
    explanation = _(
        "What this client has used of its limits goes back to zero, daily and monthly quotas "
        "included. History is kept, and limits that it shares with others are not touched."
    )

    reason = forms.CharField(
        label=_("Reason"),
        max_length=300,
        required=False,
        widget=forms.TextInput({"class": "vTextField"}),
    )

    @classmethod
    def applies(cls, client: Client) -> bool:
        return bool(client.own_counts(most=1))

    def perform(self) -> None:
        client, reason = self.client, self.cleaned_data["reason"]
        before = self._used()
        try:
            quotas.reset(client.own_counts())
        except Unavailable:
            message = _("Redis is not answering, so the budget was not reset. Try again later.")
            raise ValidationError(message) from None
        summary = _("budget of %s") % client.name + (f" ({reason})" if reason else "")
        account_id = client.own_account.pk if client.own_account else None
        after = self._used()
        edits = [Edit(limit, used, after.get(limit, "")) for limit, used in before.items()]
        audit.record(*client.change_key, "reset", summary, edits, account_id=account_id)

    def _used(self) -> dict[str, str]:
        counts = [Count(*count) for count in self.client.own_counts(most=0)]
        label = self.client.effective.label if self.client.effective else str
        found = readings(counts) or {}
        return {label(c.counter): f"{found[c].used:,}" for c in counts if c in found}

    def outcome(self) -> str:
        told = _("The budget of %s has been reset.") % self.client.name
        used = "; ".join(f"{used} of {limit}" for limit, used in self._used().items())
        return f"{told} {_('In use now: %s.') % used}" if used else told


class Raise(ClientAction):
    title = button = _("Grant a temporary raise")
    explanation = _(
        "It starts now and ends by itself. What has been used so far still counts. To extend a "
        "raise that is running, grant the same again for longer."
    )
    needs = "add_override"

    limit = forms.TypedChoiceField(label=_("Limit"), required=False, coerce=int, empty_value=None)
    to = forms.CharField(
        label=_("Raise to"),
        max_length=40,
        initial="200%",
        help_text=_("A share of the plan's amount, such as 200%, or for one limit an amount."),
    )
    seconds = forms.TypedChoiceField(
        label=_("For"),
        coerce=int,
        initial=DAY,
        choices=[
            (HOUR, _("1 hour")),
            (6 * HOUR, _("6 hours")),
            (DAY, _("24 hours")),
            (3 * DAY, _("3 days")),
            (WEEK, _("7 days")),
            (30 * DAY, _("30 days")),
        ],
    )
    reason = forms.CharField(
        label=_("Reason"), max_length=300, widget=forms.TextInput({"class": "vTextField"})
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        ids = [x.id for x in self._effective.limits if x.id and x.per != Limit.Per.EVERYONE]
        limits = Limit.objects.filter(pk__in=ids).select_related("plan", "endpoint")
        field: Any = self.fields["limit"]
        field.choices = [("", _("All limits")), *((x.pk, f"{x.place}: {x}") for x in limits)]

    @property
    def _effective(self) -> EffectiveLimits:
        assert self.client.effective
        return self.client.effective

    def clean_to(self) -> dict[str, int | None]:
        text = self.cleaned_data["to"]
        number = text.removesuffix("%")
        try:
            value = Rate.parse(f"{number}/day").amount
        except InvalidRate:
            message = _("Give a share such as 200%, or an amount such as 5,000 or 5k.")
            raise ValidationError(message) from None
        is_share = number != text
        return {"amount": None if is_share else value, "percent": value if is_share else None}

    def perform(self) -> None:
        data, now = self.cleaned_data, history.now()
        ends = now + timedelta(seconds=data["seconds"])
        same = {"account": self.row, "limit_id": data["limit"], **data["to"]}
        running = Override.objects.filter(starts_at__lte=now, ends_at__gt=now, **same).first()
        if running and running.ends_at and running.ends_at >= ends:
            message = _("That raise already runs until %s. Choose a longer time to extend it.")
            raise ValidationError(message % in_words(running.ends_at))
        override = self._override = running or Override(starts_at=now, **same)
        override.ends_at, override.reason = ends, data["reason"]
        override.author_id = self.request.user.pk
        override.full_clean()
        if not running:
            self._check_it_raises(callers.Override(0, 0, data["limit"], **data["to"]))
        override.save()

    def outcome(self) -> str:
        stored = Override.objects.get(pk=self._override.pk)
        values = {"name": self.client.name, "to": stored, "end": in_words(stored.ends_at)}
        return _("%(name)s has a raise: %(to)s, until %(end)s.") % values

    def _check_it_raises(self, new: callers.Override) -> None:
        """The latest override wins, so a smaller one would take back an earlier raise."""
        assert self.client.caller
        before = self._effective
        variant = self.client.caller.variant() or callers.Variant(Calendar(), ())
        variant = variant._replace(overrides=(*variant.overrides, new))
        after = EffectiveLimits(policy().current(), before.plan, before.limits, variant)
        was = {counter.limit_id: counter for counter in before.budget.counters}
        pairs = [(was[c.limit_id], c) for c in after.budget.counters if c.limit_id in was]
        for old, now in pairs:
            if now.rate.amount < old.rate.amount:
                message = _("That would lower %(old)s to %(new)s.")
                raise ValidationError(message % {"old": old.rate, "new": now.rate})
        if all(old.rate == now.rate for old, now in pairs):
            raise ValidationError(_("That would raise no limit above what it is now."))


class ChangePlan(ClientAction, Move):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.initial = {"plan": self.row.plan_id}

    def outcome(self) -> str:
        account = self.rows.get()
        return _("%(name)s is now on %(plan)s.") % {"name": account, "plan": account.plan}


ACTIONS: dict[str, type[ClientAction]] = {"reset": Reset, "raise": Raise, "plan": ChangePlan}


def offered(request: HttpRequest, client: Client, names: Iterable[str] = ACTIONS) -> dict[str, str]:
    """The titles of those that this user may take on the client, by name."""
    permitted = (name for name in names if may(request, ACTIONS[name].needs))
    return {name: ACTIONS[name].title for name in permitted if ACTIONS[name].applies(client)}
