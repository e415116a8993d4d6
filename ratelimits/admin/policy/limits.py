"""Limits: on their own pages, and inline on a plan's or an endpoint's."""

import functools
from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.forms.models import BaseInlineFormSet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import PolicyAdmin, PolicyInline
from ratelimits.admin.policy.evidence import peaks
from ratelimits.gateway.limitations import limitations
from ratelimits.models import Endpoint, Limit
from ratelimits.preview import State
from ratelimits.preview.affordability import priced_routes, shortfalls

_MOST_TOLD = 10
_FIELDS = ("rate", "burst", "meter", "label", "overage", "per", "algorithm", "max_delay", "shadow")


def listed(limits: Iterable[tuple[Limit, object]]) -> str:
    """For a cell of a changelist: each limit, beside the plan or endpoint that narrows it."""
    rows = ((limit, f"({where})" if where else "") for limit, where in limits)
    return format_html_join("", '<div>{} <span class="quiet">{}</span></div>', rows) or "—"


def warn_of_shortfalls(
    request: HttpRequest, plan_id: int | None = None, endpoint_id: int | None = None
) -> None:
    """Of all that stand, even on a plan that nobody is on yet."""
    snapshot = State.read(only_accounts=()).snapshot
    plans = [plan for plan in snapshot.plans.values() if plan_id in (None, plan.id)]
    routes = [
        route
        for route in priced_routes(snapshot)
        if endpoint_id in (None, route.endpoint and route.endpoint.id)
    ]
    found = [shortfall for plan in plans for shortfall in shortfalls(snapshot, plan, routes)]
    for shortfall in found[:_MOST_TOLD]:
        text = _("The plan “%(plan)s” can never afford %(cause)s. Such calls get a 403.")
        messages.warning(request, text % {"plan": shortfall.plan.name, "cause": shortfall.cause})
    if rest := found[_MOST_TOLD:]:
        text = _("More that can never be afforded, not listed here: %(count)d.")
        messages.warning(request, text % {"count": len(rest)})


def tell_of_gateways(
    request: HttpRequest, limits: Iterable[Limit], endpoint: Endpoint | None = None
) -> None:
    for text in limitations(limits, endpoint):
        messages.info(request, text)


class LimitFormSet(BaseInlineFormSet):  # type: ignore[type-arg]
    def clean(self) -> None:
        """Check the limits as they will be once all are saved, so that two may trade places."""
        super().clean()
        if any(self.errors):
            return
        kept = [
            form
            for form in self.forms
            if (form.instance.pk or form.has_changed()) and form not in self.deleted_forms
        ]
        other = "endpoint_id" if self.fk.name == "plan" else "plan_id"
        groups: dict[int | None, list[Limit]] = {}
        for form in kept:
            earlier = groups.setdefault(getattr(form.instance, other), [])
            if form.has_changed():  # as saving it will
                form.instance.set_by_customer = False
            try:
                form.instance.check_among(earlier)
            except ValidationError as error:
                form.add_error(None, error)
            earlier.append(form.instance)
            form.instance.saved_with = [form.instance.pk for form in self.initial_forms]


class LimitInline(PolicyInline):
    model = Limit
    formset = LimitFormSet
    classes = ("ratelimits-limits",)

    def get_extra(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> int:
        return 0 if obj else 1

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).select_related("plan", "endpoint")

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.is_relation:  # read once for all rows, and with no icons to widen them
            field = db_field.formfield(empty_label=_("All"))
            field.choices = list(iter(field.choices))
            return field
        if db_field.name == "overage":
            kwargs["widget"] = forms.NumberInput({"placeholder": _("no cap")})
        if db_field.name == "algorithm":
            kwargs["choices"] = db_field.get_choices(blank_choice=[("", _("Automatic"))])
        return super().formfield_for_dbfield(db_field, request, **kwargs)


class PlanLimitFormSet(LimitFormSet):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        read_once = functools.cache(functools.partial(peaks, self.instance))  # only if shown
        for limit in self.get_queryset():
            limit.read_peaks = read_once


class PlanLimitInline(LimitInline):
    formset = PlanLimitFormSet
    fields = (*_FIELDS, "endpoint", "peak_use")
    readonly_fields = ("peak_use",)

    @admin.display(description=_("peak use"))
    def peak_use(self, limit: Limit) -> str:
        found = getattr(limit, "read_peaks", dict[int, str])().get(limit.pk)
        return format_html("<span>{} {}</span>", _("Clients' peak use:"), found) if found else ""


class EndpointLimitInline(LimitInline):
    fields = (*_FIELDS, "plan")


class CapInline(LimitInline):
    fields = ("rate", "burst", "meter", "label", "algorithm", "shadow", "set_by_customer")
    readonly_fields = ("set_by_customer",)
    verbose_name, verbose_name_plural = _("cap"), _("caps on this key")


@admin.register(Limit)
class LimitAdmin(PolicyAdmin):
    list_display = ("__str__", "on_plan", "on_endpoint", "shadow")
    list_filter = ("plan", "shadow", "per", "meter")
    list_select_related = ("plan", "endpoint")
    search_fields = ("rate", "meter", "plan__name", "endpoint__match")
    fields = ("plan", "endpoint", *_FIELDS)

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).filter(key=None)  # a cap is on its key's page

    @admin.display(description=_("plan"), ordering="plan__name")
    def on_plan(self, limit: Limit) -> object:
        return limit.plan or _("Every plan")

    @admin.display(description=_("endpoint"), ordering="endpoint__match")
    def on_endpoint(self, limit: Limit) -> object:
        return limit.endpoint or _("Every endpoint")

    def report(self, request: HttpRequest, row: Limit) -> None:
        warn_of_shortfalls(request, row.plan_id, row.endpoint_id)
        tell_of_gateways(request, [row])
