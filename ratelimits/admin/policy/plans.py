"""Plans and endpoints, each with its limits."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.widgets import AdminTextareaWidget
from django.db.models import Count, Prefetch
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import PolicyAdmin, PolicyForm
from ratelimits.admin.editing.fields import ShowsScopes, Suggesting
from ratelimits.admin.policy.limits import (
    EndpointLimitInline,
    PlanLimitInline,
    listed,
    tell_of_gateways,
    warn_of_shortfalls,
)
from ratelimits.admin.policy.overruling import contest
from ratelimits.admin.policy.retiring import Retire
from ratelimits.http.site.coverage import coverable, elsewhere
from ratelimits.models import Endpoint, Limit, Plan
from ratelimits.policy.endpoints import Endpoints
from ratelimits.policy.snapshot import Rows, Snapshot
from ratelimits.preview.effect import some_of

_BAD = '<strong class="ratelimits-bad">{}</strong>'


class PlanForm(PolicyForm):
    successor = forms.ModelChoiceField(
        Plan.objects.filter(default_for=None),
        label=_("Next default"),
        required=False,
        empty_label=_("No plan: unlimited"),
        help_text=_("If you change “default for”, the plan that takes over this one's callers."),
    )

    class Meta:
        widgets = {"description": AdminTextareaWidget({"rows": 2})}

    def clean(self) -> None:
        super().clean()
        if self.cleaned_data.get("successor") and "default_for" not in self.changed_data:
            self.add_error("successor", _("Change “default for” too, or leave this empty."))


@admin.register(Plan)
class PlanAdmin(PolicyAdmin):
    form = PlanForm
    inlines = (PlanLimitInline,)
    list_display = ("name", "limit_list", "account_count", "default_for", "priority", "public")
    search_fields = ("name", "slug")
    prepopulated_fields = {"slug": ("name",)}
    delete_action = Retire

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        handing_over = obj and obj.default_for and self.has_change_permission(request, obj)
        default = ("default_for", "successor") if handing_over else ("default_for",)
        return (("name", "slug"), "description", *default, "public", "priority", "counting")

    def get_queryset(self, request: HttpRequest) -> Any:
        limits = Prefetch("limits", Limit.objects.select_related("endpoint"))
        plans = super().get_queryset(request).annotate(account_count=Count("accounts"))
        return plans.prefetch_related(limits).order_by("name")

    @admin.display(description=_("limits"))
    def limit_list(self, plan: Plan) -> str:
        return listed((limit, limit.endpoint) for limit in plan.limits.all())

    @admin.display(description=_("accounts"), ordering="account_count")
    def account_count(self, plan: Any) -> str:
        return self.link(f"{plan.account_count:,}", "account_changelist", plan__id__exact=plan.pk)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if (successor := form.cleaned_data.get("successor")) and form.initial.get("default_for"):
            successor.default_for = form.initial["default_for"]
            successor.save()

    def report(self, request: HttpRequest, row: Plan) -> None:
        warn_of_shortfalls(request, plan_id=row.pk)
        tell_of_gateways(request, Limit.objects.filter(plan=row))


def suggestions() -> list[tuple[str, str]]:
    """Each URL's name beside its path, or its path if it has no name."""
    offered = {url.title: url.glob if url.match.url_name else "" for url in coverable().all[::-1]}
    return sorted(offered.items())


class EndpointForm(PolicyForm):
    class Meta:
        widgets = {"match": Suggesting(suggestions)}


@admin.register(Endpoint)
class EndpointAdmin(ShowsScopes, PolicyAdmin):
    form = EndpointForm
    inlines = (EndpointLimitInline,)
    list_display = ("match", "method", "matches", "cost", "limit_list", "exempt")
    list_filter = ("exempt", "method", "priority")
    search_fields = ("match",)
    readonly_fields = ("matches", "scope_list")

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        found = ("matches",) if obj else ()
        return (
            (None, {"fields": ("match", *found, "method", "cost", "charge", "meters", "exempt")}),
            (_("Access"), {"fields": (self.scopes_field(request, obj), "name_field")}),
            (_("Under stress"), {"fields": ("priority", "on_outage")}),
        )

    def get_queryset(self, request: HttpRequest) -> Any:
        limits = Prefetch("limits", Limit.objects.select_related("plan"))
        return super().get_queryset(request).prefetch_related(limits)

    @admin.display(description=_("limits"))
    def limit_list(self, endpoint: Endpoint) -> str:
        return listed((limit, limit.plan) for limit in endpoint.limits.all())

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist, endpoints = super().get_changelist_instance(request), _endpoints()
        for row in changelist.result_list:
            row.among = endpoints  # read once for the page
        return changelist

    @admin.display(description=_("matches"))
    def matches(self, endpoint: Endpoint) -> str:
        if not coverable().matching(endpoint.match):
            return elsewhere(endpoint.match) or format_html(_BAD, _("Matches no URL"))
        won, lost = contest(endpoint, getattr(endpoint, "among", None) or _endpoints())
        urls = Truncator(", ".join(won)).chars(120)
        if not won:
            return format_html(_BAD, _("Overruled by %s") % _winners(lost))
        if not lost:
            return urls
        note = _("Elsewhere overruled by %s") % _winners(lost)
        return format_html('{} <div class="quiet">{}</div>', urls, note)

    def report(self, request: HttpRequest, row: Endpoint) -> None:
        won, lost = contest(row, _endpoints())
        if not coverable().matching(row.match):
            if not elsewhere(row.match):
                text = _("“%(match)s” matches none of this site's URLs. Check its spelling.")
                messages.warning(request, text % {"match": row.match})
        elif not won:
            text = _("“%(match)s” is overruled by %(others)s on every URL that it matches.")
            messages.warning(request, text % {"match": row, "others": _winners(lost)})
        if row.exempt and (row.cost is not None or row.limits.exists()):
            messages.warning(request, _("While it is exempt, its cost and limits do not apply."))
        warn_of_shortfalls(request, endpoint_id=row.pk)
        tell_of_gateways(request, Limit.objects.filter(endpoint=row), row)


def _endpoints() -> Endpoints:
    return Snapshot(Rows(endpoints=list(Endpoint.objects.all()))).endpoints


def _winners(names: list[str]) -> str:
    return some_of((f"“{name}”" for name in names), len(names))
