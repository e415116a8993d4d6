"""Deleting a plan, once its accounts and the callers that it is the default for have a place."""

from typing import Any

from django import forms
from django.http import HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.admin.customers.moves import move, told_moved
from ratelimits.admin.editing.deleting import Delete
from ratelimits.admin.editing.pages import may
from ratelimits.models import Account, Limit, Override, Plan
from ratelimits.preview import State
from ratelimits.preview.state import limit_changed_by

UNLIMITED = "unlimited"


class Retire(Delete):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accounts = Account.objects.filter(plan__in=self.doomed)
        others = Plan.objects.exclude(pk__in=[plan.pk for plan in self.doomed])
        self.bound_for = Account.objects.filter(next_plan__in=self.doomed)
        if count := (self.accounts | self.bound_for).count():
            label = ngettext("Move %s account to", "Move %s accounts to", count) % f"{count:,}"
            self.fields["plan"] = forms.ModelChoiceField(others, label=label)
        free = [(plan.pk, plan.name) for plan in others.filter(default_for=None)]
        for kind in filter(None, (plan.default_for for plan in self.doomed)):
            self.fields[kind] = forms.ChoiceField(
                label=_("%s go to") % Plan.Default(kind).label,
                choices=[("", "---------"), *free, (UNLIMITED, _("No plan: unlimited"))],
            )

    @property
    def explanation(self) -> str:
        return _(
            "The plan and its limits go for good. History stays. Overrides follow if they can."
        )

    def roots(self) -> list[Any]:
        """Not the plans themselves, since Django would read every account that protects them."""
        return list(Limit.objects.filter(plan__in=self.doomed))

    def obstacles(self) -> list[str]:
        if "plan" in self.fields and not may(self.request, "change_account"):
            return [_("It has accounts, and you may not move them.")]
        return super().obstacles()

    def clean(self) -> None:
        heirs = list(self._heirs().values())
        if len(set(heirs)) < len(heirs):
            raise forms.ValidationError(_("A plan can be the default for one kind of caller only."))

    def _heirs(self) -> dict[str, Plan]:
        data = getattr(self, "cleaned_data", {})
        chosen = {kind: data.get(kind, UNLIMITED) for kind in Plan.Default.values}
        return {kind: Plan.objects.get(pk=pk) for kind, pk in chosen.items() if pk != UNLIMITED}

    def expected(self, before: State) -> State:
        after = before
        if "plan" in self.fields:
            ids = self.accounts.values_list("pk", flat=True)
            after = after.moved(ids, self.cleaned_data["plan"])
        for kind, heir in self._heirs().items():
            after = after.with_default(kind, heir)
        heirs = self._limits_for_overrides(after)
        gone = (row for row in self.going() if not (isinstance(row, Override) and row.pk in heirs))
        # The old limits stay in it, so that the overrides which outlive them still find their like.
        limits = set(self.roots())
        return after.without(row for row in gone if row not in limits)

    def _limits_for_overrides(self, state: State) -> dict[int, int]:
        """By override: the limit on its account's plan that takes the place of one that goes."""
        going, found = {limit.pk for limit in self.roots()}, {}
        for pk, override in state.overrides.items():
            if override.limit_id in going:
                plan_id = state.accounts[override.account_id].plan_id
                found[pk] = limit_changed_by(override, plan_id, state.snapshot)
        return {pk: limit_id for pk, limit_id in found.items() if limit_id}

    def perform(self) -> None:
        if "plan" in self.fields:
            plan = self.cleaned_data["plan"]
            self.bound_for.store_scheduled()
            self._moved = move(self.accounts, plan)
            for account in self.bound_for:
                account.change_plan(plan, at=account.next_plan_at)
        super().perform()
        for kind, heir in self._heirs().items():
            heir.default_for = kind
            heir.save()

    def response(self) -> HttpResponse:
        if "plan" in self.fields:
            self.admin.message_user(
                self.request, told_moved(self._moved, self.cleaned_data["plan"])
            )
        for kind in self.fields.keys() & Plan.Default.values:
            heir = Plan.objects.filter(default_for=kind).first()
            text = _("%(who)s are now on “%(plan)s”.") if heir else _("%(who)s are now unlimited.")
            values = {"who": Plan.Default(kind).label, "plan": heir}
            self.admin.message_user(self.request, text % values)
        return super().response()
