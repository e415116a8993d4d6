"""API keys. A secret is only ever in the answer to the POST that made it."""

from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from ratelimits.admin.base import PolicyAdmin, PolicyForm
from ratelimits.admin.customers.key_actions import Revoke, Rotate, show_secret, show_secret_again
from ratelimits.admin.customers.key_search import key_in, keys_named
from ratelimits.admin.customers.users import PicksUser, username_lookup
from ratelimits.admin.editing.fields import ShowsScopes
from ratelimits.admin.policy.limits import CapInline
from ratelimits.models import APIKey, Change, Submission, Usage
from ratelimits.models.history import Span
from ratelimits.models.keys import check_may_act_as
from ratelimits.policy import audit
from ratelimits.views import submissions

_ROWS_SHOWN = 100
_USE_SHOWN = timedelta(days=7)
_SOON = timedelta(days=14)


class IssueForm(PolicyForm):
    by: Any = None

    def clean_expires_at(self) -> Any:
        expiry = self.cleaned_data["expires_at"]
        if expiry and expiry <= timezone.now():
            raise ValidationError(_("This is in the past, so the key would never work."))
        return expiry

    def clean(self) -> None:
        super().clean()
        check_may_act_as(self.by, self.cleaned_data.get("user"))


def status_of(key: APIKey) -> str:
    """Whether it works, and if not, why."""
    if not key.is_active:
        reason = key.status
    elif key.account.suspended:
        reason = str(_("account suspended"))
    elif not getattr(key.user, "is_active", True):
        reason = str(_("user deactivated"))
    else:
        return key.status
    return format_html('<strong class="ratelimits-bad">{}</strong>', reason)


class StatusFilter(admin.SimpleListFilter):
    title = _("status")
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return (
            ("active", _("Active")),
            ("expiring", _("Expires within 14 days")),
            ("expired", _("Expired")),
            ("revoked", _("Revoked")),
        )

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        now, live = timezone.now(), Q(revoked_at=None)
        states = {
            "active": live & ~Q(expires_at__lte=now),
            "expiring": live & Q(expires_at__range=(now, now + _SOON)),
            "expired": live & Q(expires_at__lte=now),
            "revoked": ~live,
        }
        return queryset.filter(states.get(self.value() or "", Q()))


@admin.register(APIKey)
class APIKeyAdmin(PicksUser, ShowsScopes, PolicyAdmin):
    list_display = ("name", "hint", "account", "user", "state", "expires_at", "last_used_at")
    list_filter = (StatusFilter,)
    list_select_related = ("account", "user")
    search_fields = ("name", "hint", "account__name", "account__slug", username_lookup())
    search_help_text = _("By name, account or user, or the key: whole, or its last six characters.")
    autocomplete_fields = ("account",)
    actions = (Revoke.for_list(_("Revoke selected API keys")),)
    row_actions = (Rotate, Revoke)
    show_full_result_count = False

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        chosen = (
            "account",
            "name",
            "user",
            self.scopes_field(request, obj),
            "networks",
            "expires_at",
        )
        if obj is None:
            return chosen
        return ("hint", "state", *chosen, "created_at", "last_used_at")

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        fixed = ("hint", "state", "account", "user", "scope_list", "created_at", "last_used_at")
        return fixed if obj else ()

    def get_inlines(self, request: HttpRequest, obj: Any = None) -> Any:
        return (CapInline,) if obj and obj.pk else ()

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        kwargs["form"] = self.form if obj else IssueForm
        form = super().get_form(request, obj, change, **kwargs)
        form.by = request.user
        return form

    @admin.display(description=_("status"))
    def state(self, key: APIKey) -> str:
        return status_of(key)

    def only_accounts(self, row: APIKey) -> list[int]:
        return [row.account_id]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.may_hold(request, obj) and not (obj and obj.revoked_at)

    def may_hold(self, request: HttpRequest, key: APIKey | None) -> bool:
        """Whoever may not hold a key may not widen or prolong it either."""
        try:
            check_may_act_as(request.user, key and key.user)
        except ValidationError:
            return False
        return bool(super().has_change_permission(request, key))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        key = self.get_object(request, object_id) if submissions.TOKEN in request.POST else None
        if key and key.revoked_at and self.may_hold(request, key):
            text = _("Not saved: this key was revoked after you opened it, and cannot be edited.")
            messages.error(request, text)
            return redirect(request.get_full_path())
        return super().change_view(request, object_id, *args, **kwargs)

    @sensitive_variables()
    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if change:
            super().save_model(request, obj, form, change)
        else:
            obj.unshown_secret = obj.issue(request.user, submissions.seed(request))

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: Any = None) -> Any:
        return show_secret(self, request, vars(obj).pop("unshown_secret"))

    def response_repeated(self, request: HttpRequest, first: Submission) -> HttpResponse:
        return show_secret_again(self, request) or super().response_repeated(request, first)

    def page(self, request: HttpRequest, row: APIKey | None) -> dict[str, Any]:
        if row is None:
            only_save = {"show_save_and_continue": False, "show_save_and_add_another": False}
            return {"title": _("Issue an API key"), **only_save}
        trail = Change.objects.filter(account_id=row.account_id, **audit.lookups_of(row))
        return {
            "may_rotate": not row.rotated_at
            and self.has_add_permission(request)
            and self.has_change_permission(request, row),
            "may_revoke": not row.revoked_at and self.has_change_permission(request),
            "trail": trail[:_ROWS_SHOWN],
            "use": _use_of(row),
        }

    def get_urls(self) -> Any:
        view = self.admin_site.admin_view(self.search_view)
        return [path("search/", view, name="ratelimits_apikey_search"), *super().get_urls()]

    @method_decorator(sensitive_post_parameters("q"))
    @sensitive_variables()
    def search_view(self, request: HttpRequest) -> HttpResponse:
        """Leads to the list, with a secret's hint in place of the secret."""
        if not self.has_view_or_change_permission(request):
            raise PermissionDenied
        query, text = request.GET.copy(), request.POST.get("q", "")[:300]
        if key_in(text):
            query.clear()  # no filter may hide it
            text = (
                APIKey.objects.filter(keys_named(text)).values_list("hint", flat=True).first() or ""
            )
            if not text:
                messages.warning(request, _("No key has that secret. Is all of it there?"))
        query["q"] = text
        return redirect(f"{self.url('apikey_changelist')}?{query.urlencode()}")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        named = queryset.filter(keys_named(search_term))
        if key_in(search_term):
            return named, False
        found, repeats = super().get_search_results(request, queryset, search_term)
        return (found | named if search_term else found), repeats


def _use_of(key: APIKey) -> Any:
    hours = Usage.objects.filter(
        key_id=key.pk, span=Span.HOUR, start__gte=timezone.now() - _USE_SHOWN
    )
    totals = {f"{name}_sum": Sum(name) for name in ("allowed", "units", "refused")}
    rows = hours.values("start", "endpoint").annotate(**totals)
    return rows.order_by("-start", "endpoint")[:_ROWS_SHOWN]
