"""Moving accounts to another plan, many at a time."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimits.admin.editing.actions import Action
from ratelimits.models import Account, Plan, history
from ratelimits.preview import State
from ratelimits.preview.effect import some_of

ONE_BY_ONE = 100  # more accounts than this are moved in bulk, with no `post_save`


def move(accounts: Any, plan: Plan) -> int:
    """Returns how many more accounts the plan has afterwards."""
    accounts.store_scheduled()
    on_plan = Account.objects.filter(plan=plan)
    had, moving = on_plan.count(), accounts.exclude(plan=plan)
    if moving.count() <= ONE_BY_ONE:
        for account in moving:
            account.plan = plan
            account.save(update_fields=["plan"])
    else:
        moving.change_plan(plan)
    return on_plan.count() - had


def told_moved(count: int, plan: Plan) -> str:
    text = ngettext(
        "%(count)s account was moved to “%(plan)s”.",
        "%(count)s accounts were moved to “%(plan)s”.",
        count,
    )
    return text % {"count": f"{count:,}", "plan": plan}


class Move(Action):
    name = "move"
    title, button = _("Change plan"), _("Change plan")
    explanation = _("It applies at once. What has been used today and this month still counts.")

    plan: Any = forms.ModelChoiceField(Plan.objects.all(), label=_("New plan"))

    def clean_plan(self) -> Any:
        plan = self.cleaned_data["plan"]
        if not self.rows.exclude(plan=plan).exists():
            raise forms.ValidationError(_("Nothing would change: it is on this plan already."))
        return plan

    def expected(self, before: State) -> State:
        return before.moved(self.rows.values_list("pk", flat=True), self.cleaned_data["plan"])

    def perform(self) -> None:
        plan = self.cleaned_data["plan"]
        later = self.rows.filter(next_plan_at__gt=history.now()).exclude(next_plan=plan)
        self._scheduled = [f"{a} → {b}" for a, b in later.values_list("name", "next_plan__name")]
        self._moved = move(self.rows, plan)

    def outcome(self) -> str:
        return told_moved(self._moved, self.cleaned_data["plan"])

    def response(self) -> HttpResponse:
        response = super().response()
        if later := self._scheduled:
            text = _("A change of plan that was scheduled earlier still comes for: %s.")
            messages.warning(self.request, text % some_of(later, len(later)))
        return response
