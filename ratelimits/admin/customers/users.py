"""Picking a user by searching, whatever the user model and whether or not it is in the admin."""

from typing import Any

from django.contrib.admin.widgets import AutocompleteSelect
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, JsonResponse

from ratelimits.admin.base import PolicyForm
from ratelimits.admin.editing.pages import may, url_on

_PAGE = 20


class UserSelect(AutocompleteSelect):
    chosen: Any = None  # a user who is loaded already, so that a row costs no query

    def get_url(self) -> str:
        return url_on(self.admin_site.name, "users")

    def optgroups(self, name: str, value: Any, attrs: Any = None) -> Any:
        if self.chosen is None or value != [str(self.chosen.pk)]:
            return super().optgroups(name, value, attrs)
        return [(None, [self.create_option(name, self.chosen.pk, str(self.chosen), True, 0)], 0)]


class UserForm(PolicyForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "user" in self.fields and self.instance.user_id is not None:
            self.fields["user"].widget.widget.chosen = self.instance.user


class PicksUser:
    """For the admin of a model with a `user` field."""

    admin_site: Any

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "user":
            kwargs["widget"] = UserSelect(db_field, self.admin_site)
        return super().formfield_for_foreignkey(db_field, request, **kwargs)  # type: ignore[misc]


def username_lookup() -> str:
    return f"user__{get_user_model().USERNAME_FIELD}"


def search_users(request: HttpRequest) -> JsonResponse:
    """Answers the admin's autocomplete widget."""
    if not may(request, "add_apikey", "add_membership", "change_membership"):
        raise PermissionDenied
    model = get_user_model()
    term, page = request.GET.get("term", "").replace("\0", "").strip(), request.GET.get("page", "")
    start = (max(int(page), 1) - 1) * _PAGE if page.isdecimal() and len(page) < 7 else 0
    matches = Q(**{f"{model.USERNAME_FIELD}__icontains": term})
    users = model._default_manager.filter(matches).order_by(model.USERNAME_FIELD)
    found = list(users[start : start + _PAGE + 1])
    results = [{"id": str(user.pk), "text": str(user)} for user in found[:_PAGE]]
    return JsonResponse({"results": results, "pagination": {"more": len(found) > _PAGE}})
