"""Permissions, addresses and rendering, which every page of ours needs."""

from collections.abc import Collection
from typing import Any

from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html

from ratelimits.admin.editing import theme


def may(request: HttpRequest, *permissions: str) -> bool:
    """Whether the user has any of these permissions of this app."""
    user: Any = request.user
    return any(user.has_perm(f"ratelimits.{permission}") for permission in permissions)


def may_view(request: HttpRequest, model_name: str) -> bool:
    return may(request, f"view_{model_name}", f"change_{model_name}")


def url_on(site: str | None, page: str, *args: object, **query: object) -> str:
    """The address of one of this app's pages, such as "apikey_changelist", on an admin site."""
    given = {name: str(value) for name, value in query.items()}
    return reverse(f"admin:ratelimits_{page}", args=args, current_app=site, query=given)


class ModelAdmin(theme.ModelAdmin):
    """For pages with no model form."""

    class Media:
        css = {"all": theme.STYLES}

    def only_accounts(self, row: Any) -> Collection[int] | None:
        """The accounts that an edit of the row can touch, to speed up its preview. None for all."""
        return None

    def render(
        self, request: HttpRequest, template: str, title: object, context: dict[str, Any]
    ) -> TemplateResponse:
        """A page of our own. Its template extends admin/ratelimits/page.html."""
        request.current_app = self.admin_site.name
        shared = {"title": title, "opts": self.opts, "stylesheets": theme.STYLES}
        shared |= {"unfold": theme.UNFOLD, "has_view_permission": self.has_view_permission(request)}
        context = self.admin_site.each_context(request) | shared | context
        return TemplateResponse(request, f"admin/ratelimits/{template}.html", context)

    def url(self, page: str, *args: object, **query: object) -> str:
        return url_on(self.admin_site.name, page, *args, **query)

    def link(self, text: object, page: str, *args: object, **query: object) -> str:
        return format_html('<a href="{}">{}</a>', self.url(page, *args, **query), text)
