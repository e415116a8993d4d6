"""Accounts, with their members and keys."""

import functools
from typing import Any
from zoneinfo import available_timezones

from django.contrib import admin
from django.db.models import Count, OuterRef, Subquery
from django.db.models.functions import Coalesce
from django.http import HttpRequest
from django.urls import path
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import PolicyAdmin, PolicyForm, PolicyInline
from ratelimits.admin.customers.keys import status_of
from ratelimits.admin.customers.moves import Move
from ratelimits.admin.customers.overrides import OverrideInline
from ratelimits.admin.customers.users import PicksUser, UserForm, search_users, username_lookup
from ratelimits.admin.editing.fields import Suggesting
from ratelimits.admin.editing.pages import may_view
from ratelimits.models import Account, APIKey, Membership
from ratelimits.models.applications import OAuthApplication, provider_is_installed

MEMBERS_INLINE = 100  # an account with more has them on pages of their own
KEYS_SHOWN = 20


@functools.cache
def _time_zones() -> list[tuple[str, str]]:
    return [(name, "") for name in sorted(available_timezones())]


class AccountForm(PolicyForm):
    class Meta:
        widgets = {"time_zone": Suggesting(_time_zones)}


class MemberInline(PicksUser, PolicyInline):
    model = Membership
    form = UserForm
    classes = ("ratelimits-members",)

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).select_related("user")


class ApplicationInline(PolicyInline):
    model = OAuthApplication


@admin.register(Account)
class AccountAdmin(PolicyAdmin):
    form = AccountForm
    list_display = ("name", "support", "slug", "plan", "key_count", "standing")
    list_filter = ("plan", "suspended")
    list_select_related = ("plan",)
    search_fields = ("name", "slug", "contact_email", "external_id")
    actions = (Move.for_list(_("Move selected accounts to another plan")),)
    prepopulated_fields = {"slug": ("name",)}
    fields = (
        *(("name", "slug"), "plan", "next_plan", "next_plan_at", "suspended"),
        *("contact_email", "external_id", "billing_day", "time_zone"),
    )

    def only_accounts(self, row: Account) -> list[int]:
        return [row.pk]

    def get_list_display(self, request: HttpRequest) -> Any:
        hidden = () if may_view(request, "apikey") else ("key_count",)  # it links to the keys
        return [name for name in super().get_list_display(request) if name not in hidden]

    def get_inlines(self, request: HttpRequest, obj: Any = None) -> Any:
        crowded = obj and obj.pk and obj.memberships.count() > MEMBERS_INLINE
        applications = (ApplicationInline,) if provider_is_installed() else ()
        return (*(() if crowded else (MemberInline,)), *applications, OverrideInline)

    def get_queryset(self, request: HttpRequest) -> Any:
        keys = APIKey.objects.filter(account=OuterRef("pk")).order_by().values("account")
        count = Subquery(keys.annotate(count=Count("pk")).values("count"))
        return super().get_queryset(request).annotate(key_count=Coalesce(count, 0))

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        field: Any = super().formfield_for_dbfield(db_field, request, **kwargs)
        if db_field.name in ("plan", "next_plan"):  # a cross would read as "take it off the plan"
            field.widget.can_delete_related = False
        return field

    @admin.display(description=_("support"))
    def support(self, account: Account) -> str:
        return self.link(_("Usage and refusals"), "client", account.subject)

    @admin.display(description=_("keys"))
    def key_count(self, account: Any) -> str:
        return self.link(account.key_count, "apikey_changelist", account__id__exact=account.pk)

    @admin.display(description=_("in service"), boolean=True, ordering="suspended")
    def standing(self, account: Account) -> bool:
        return not account.suspended

    def page(self, request: HttpRequest, row: Account | None) -> dict[str, Any]:
        context: dict[str, Any] = {}
        if row and may_view(request, "apikey"):
            keys = row.keys.select_related("user")[:KEYS_SHOWN]
            context["keys"] = [(key, status_of(key)) for key in keys]
        if row and may_view(request, "membership"):
            context["member_count"] = row.memberships.count()
        return context

    def get_urls(self) -> Any:
        users = path("users/", self.admin_site.admin_view(search_users), name="ratelimits_users")
        return [users, *super().get_urls()]


@admin.register(Membership)
class MembershipAdmin(PicksUser, PolicyAdmin):
    form = UserForm
    list_display = ("user", "account", "is_manager")
    list_select_related = ("user", "account")
    autocomplete_fields = ("account",)
    search_fields = ("account__name", username_lookup())
