"""Alert rules in the admin."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import escape
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.alerts.sending import SendsTests
from ratelimits.admin.base import PolicyForm
from ratelimits.conf import conf
from ratelimits.models import AlertRule
from ratelimits.reporting.alerts.sending import recipients
from ratelimits.reporting.alerts.sending.recipients import Recipient

Kind = AlertRule.Kind

# A heading, its fields, and the kinds of rule that they apply to.
_SECTIONS: tuple[tuple[Any, tuple[str, ...], tuple[str, ...]], ...] = (
    (_("Clients"), ("plans",), (Kind.CHRONIC, Kind.QUOTA, Kind.KEY)),
    (_("Refusals"), ("refusals", "active_minutes", "window_minutes"), (Kind.CHRONIC, Kind.SURGE)),
    (_("Surge"), ("refused_percent",), (Kind.SURGE,)),
    (_("Quota"), ("quota_percent", "tell_contact"), (Kind.QUOTA,)),
    (_("Expiry"), ("days_before",), (Kind.KEY,)),
    (_("Cooldown"), ("cooldown_minutes",), (Kind.CHRONIC, Kind.SURGE, Kind.QUOTA, Kind.KEY)),
)
_WHEN = {
    Kind.CHRONIC: _("%(refusals)d refusals in %(active_minutes)d of %(window_minutes)d minutes"),
    Kind.SURGE: _(
        "%(refused_percent)d%% refused in %(active_minutes)d of %(window_minutes)d minutes"
    ),
    Kind.QUOTA: _("At %(quota_percent)d%% and when used up"),
    Kind.KEY: _("%(days_before)d days before"),
    Kind.OUTAGE: _("After 2 seconds, and on recovery"),
}


class AlertRuleForm(PolicyForm):
    class Meta:
        widgets = {
            "plans": forms.CheckboxSelectMultiple,
            "channels": forms.CheckboxSelectMultiple,
            "emails": forms.Textarea({"rows": 2, "class": "vLargeTextField"}),
        }

    def clean(self) -> dict[str, Any]:
        """What the kind does not use goes back to its default, whatever was typed there."""
        for _heading, names, kinds in _SECTIONS:
            if self.cleaned_data.get("kind", kinds[0]) not in kinds:
                for name in names:
                    self.errors.pop(name, None)
                    default = [] if name == "plans" else getattr(AlertRule(), name)
                    self.cleaned_data[name] = default
        super().clean()
        return self.cleaned_data


@admin.register(AlertRule)
class AlertRuleAdmin(SendsTests):
    form = AlertRuleForm
    list_display = ("name", "kind", "condition", "on_plans", "reaches", "enabled")

    class Media:
        js = ("ratelimits/alert_rule.js",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[AlertRule]:
        return super().get_queryset(request).prefetch_related("plans", "channels")

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        field: Any = super().formfield_for_dbfield(db_field, request, **kwargs)
        if db_field.many_to_many:  # the admin's pop-up cannot add to a list of checkboxes
            field.widget.can_add_related = False
        return field

    def get_fieldsets(self, request: HttpRequest, obj: AlertRule | None = None) -> Any:
        sections = [
            (
                heading,
                {
                    "fields": names,
                    "classes": ["for-kinds", *(f"kind-{kind}" for kind in kinds)],
                    "description": _("Only for: %(kinds)s.")
                    % {"kinds": ", ".join(str(Kind(kind).label) for kind in kinds)},
                },
            )
            for heading, names, kinds in _SECTIONS
            if obj is None or obj.kind in kinds or self.has_change_permission(request, obj)
        ]
        told = ("send_email", "emails", "send_slack", "channels", "remind_minutes")
        return [
            (None, {"fields": ("name", "kind", "enabled")}),
            *sections,
            (_("Messages"), {"fields": told, "description": _defaults()}),
        ]

    @admin.display(description=_("when"))
    def condition(self, rule: AlertRule) -> str:
        return _WHEN[Kind(rule.kind)] % vars(rule)

    @admin.display(description=_("plans"))
    def on_plans(self, rule: AlertRule) -> str:
        return ", ".join(plan.name for plan in rule.plans.all()) or str(_("All"))

    @admin.display(description=_("reaches"))
    def reaches(self, rule: AlertRule) -> str:
        contact = [str(_("the account's contact"))] * rule.tell_contact
        return ", ".join(_recipients(rule) + contact) or str(_("Nobody"))

    def report(self, request: HttpRequest, row: AlertRule) -> None:
        if row.enabled and not (row.tell_contact or recipients.of_rule(row)):
            text = _("This rule reaches nobody, so its alerts show only in the admin.")
            messages.warning(request, text)

    def test_recipients(self, row: AlertRule | None) -> list[Recipient]:
        return recipients.of_rule(row)


def _recipients(rule: AlertRule | None) -> list[str]:
    return list(map(str, recipients.of_rule(rule)))


def _defaults() -> str:
    notes = [_("Default recipients: %(list)s.") % {"list": ", ".join(_recipients(None)) or "—"}]
    if not conf().SLACK_SECRET_URL:
        notes.append(str(_('For Slack, set RATELIMITS["SLACK_SECRET_URL"].')))
    if not conf().SITE_URL:
        notes.append(str(_('For links that can be clicked, set RATELIMITS["SITE_URL"].')))
    return escape(" ".join(notes))  # the admin shows a description as HTML
