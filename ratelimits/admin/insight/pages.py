"""The addresses of the dashboard and the support page, and their responses."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path, re_path
from django.utils.decorators import method_decorator
from django.utils.http import urlencode
from django.utils.text import slugify
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from ratelimits.admin.base import ReadOnly
from ratelimits.admin.customers.key_search import key_in
from ratelimits.admin.editing.pages import ModelAdmin, may
from ratelimits.admin.insight import dashboard, lookup, support
from ratelimits.admin.insight.access import client_url, may_open, open_client
from ratelimits.admin.insight.actions import ACTIONS
from ratelimits.models import Traffic
from ratelimits.reporting.usage.reports import export
from ratelimits.reporting.usage.reports.names import names
from ratelimits.reporting.usage.reports.times import PERIODS, period_of
from ratelimits.subjects import Subject
from ratelimits.views.downloads import as_csv

_SITE_EXPORTS = {"": export.of_site, "meters": export.meters_of_site, "shadow": export.shadowed}


@admin.register(Traffic)
class DashboardAdmin(ReadOnly, ModelAdmin):
    def get_urls(self) -> Any:
        def guarded(view: Any) -> Any:
            def in_this_site(request: HttpRequest, **arguments: str) -> Any:
                request.current_app = self.admin_site.name
                return view(request, **arguments)

            return self.admin_site.admin_view(in_this_site)

        action = rf"^(?P<name>{'|'.join(ACTIONS)})/(?P<subject>.+)/$"
        return [
            path("", guarded(self.changelist_view), name="ratelimits_traffic_changelist"),
            path("csv/", guarded(self.site_csv), name="ratelimits_site_csv"),
            path("find/", guarded(self.find), name="ratelimits_find"),
            path("client/<path:subject>/", guarded(self.client), name="ratelimits_client"),
            path("meters/<path:subject>/", guarded(self.meters), name="ratelimits_meters"),
            path("csv/<path:subject>/", guarded(self.client_csv), name="ratelimits_client_csv"),
            re_path(action, guarded(self.act), name="ratelimits_client_action"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self._page(request, "dashboard", _("Dashboard"), dashboard.context(request))

    def client(self, request: HttpRequest, subject: str) -> HttpResponse:
        client = open_client(request, subject)
        return self._page(request, "client", client.name, support.context(request, client))

    def meters(self, request: HttpRequest, subject: str) -> HttpResponse:
        """The part of the support page that refreshes itself."""
        client = open_client(request, subject)
        return self._page(request, "now", "", support.right_now(request, client))

    def act(self, request: HttpRequest, name: str, subject: str) -> HttpResponse:
        action = ACTIONS[name]
        if not may(request, action.needs):
            raise PermissionDenied
        client = open_client(request, subject)
        if not action.applies(client):
            raise Http404
        return action(self, request, client).respond()

    @method_decorator(sensitive_post_parameters("q"))
    @sensitive_variables()
    def find(self, request: HttpRequest) -> HttpResponse:
        """The box posts, since what is pasted in it may be a key, and addresses are logged."""
        if not may_open(request, "a"):
            raise PermissionDenied
        text = lookup.tidy(request.POST.get("q") or request.GET.get("q", ""))
        subjects = lookup.find(text, only_accounts=not may(request, "view_usage"))
        urls = {
            subject: client_url(request, subject) + (f"?{urlencode(question)}" if question else "")
            for subject, question in subjects.items()
        }
        if len(urls) == 1:
            return HttpResponseRedirect(urls.popitem()[1])
        named = names(urls)
        found = [(named[s], support.KINDS[Subject(s).kind], url) for s, url in urls.items()]
        context = {"found": found, "searched": bool(text), "most": lookup.MOST}
        context["q"] = "" if key_in(text) else text
        return self._page(request, "find", _("Look up a client"), context)

    def client_csv(self, request: HttpRequest, subject: str) -> HttpResponse:
        client = open_client(request, subject)
        try:
            window = support.window_of(request)[0]
        except ValidationError:
            raise Http404 from None
        if request.GET.get("of") == "meters":
            return _csv(
                f"{client.name} meters", export.meters_of_client(window, subject, client.name)
            )
        return _csv(client.name, export.of_client(window, subject, client.name))

    def site_csv(self, request: HttpRequest) -> HttpResponse:
        if not may(request, "view_usage"):
            raise PermissionDenied
        period, window = period_of(request.GET.get("period"))
        if (of := request.GET.get("of", "")) not in _SITE_EXPORTS:
            raise Http404
        return _csv(f"{period} {of}", _SITE_EXPORTS[of](window))

    def _page(
        self, request: HttpRequest, name: str, title: object, context: dict[str, Any]
    ) -> HttpResponse:
        shared = {
            "periods": {period: label for period, (_span, label) in PERIODS.items()},
            "may_find": may_open(request, "a"),
        }
        return self.render(request, f"insight/{name}", title, shared | context)


def _csv(name: str, rows: export.Rows) -> HttpResponse:
    return as_csv(slugify(f"usage {name}".replace(".", " ").replace(":", " "))[:80], rows)
