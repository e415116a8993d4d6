"""The site-wide controls, and the record of changes."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import PolicyAdmin, ReadOnly
from ratelimits.models import Alert, Change, Controls, Delivery
from ratelimits.policy.audit import watched


@admin.register(Controls)
class ControlsAdmin(PolicyAdmin):
    fieldsets = (
        (_("Incident switches"), {"fields": ("scale_percent", "shadow_all")}),
        (
            _("Failed logins and keys"),
            {"fields": ("login_per_address", "login_per_name", "failed_auth_per_address")},
        ),
        (_("Automatic bans"), {"fields": ("ban_after", "ban_minutes")}),
        (_("Customers"), {"fields": ("email_customers",)}),
        (_("Load shedding"), {"fields": ("shed_in_flight", "shed_queue_ms")}),
    )

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Controls:
        return Controls.load()

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        """There is one row, so its form stands in for the list."""
        return self.changeform_view(request, "1")

    def page(self, request: HttpRequest, row: Controls) -> dict[str, Any]:
        return {"title": str(row), "subtitle": None, "show_save_and_continue": False}


class KindFilter(admin.SimpleListFilter):
    """Lists the kinds without reading the whole table for them."""

    title = _("kind")
    parameter_name = "kind"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        edited: Any = (*watched(), Alert, Delivery)
        return [(model._meta.model_name, model._meta.verbose_name) for model in edited]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        kinds = ("account", "accounts") if self.value() == "account" else (self.value(),)
        return queryset.filter(kind__in=kinds) if self.value() else queryset


@admin.register(Change)
class ChangeAdmin(ReadOnly, PolicyAdmin):
    list_display = ("at", "summary", "what", "author")  # a phone has room for the first two
    fields = ("at", "author", "what", "summary")
    list_filter = (KindFilter, "at")
    search_fields = ("summary", "author")
    show_full_result_count = False

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("edits")  # a pasted list may be long

    @admin.display(description=_("action"))
    def what(self, change: Change) -> str:
        return gettext(change.action)
