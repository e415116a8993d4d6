"""Statements, which nobody edits."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import PolicyAdmin, ReadOnly
from ratelimits.models import Statement
from ratelimits.reporting.billing import export, statements
from ratelimits.views.downloads import as_csv


class CurrentList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.result_list = statements.brought_up_to_date(list(self.result_list))


@admin.register(Statement)
class StatementAdmin(ReadOnly, PolicyAdmin):
    list_display = ("name", "days", "used", "overage", "closed")
    list_filter = ("closed",)
    list_select_related = ("account",)
    search_fields = ("name", "slug", "external_id")
    ordering = ("-ends_at", "name")
    fields = ("name",)
    actions = ("download",)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return CurrentList

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        row = super().get_object(request, object_id, from_field)
        return row and statements.brought_up_to_date([row])[0]

    @admin.display(description=_("period"), ordering="starts_at")
    def days(self, statement: Statement) -> str:
        return format_html('<span class="nowrap">{}</span>', statement.period)

    @admin.display(description=_("used"))
    def used(self, statement: Statement) -> str:
        return _listed({meter: line.used for meter, line in statement.lines.items()})

    @admin.display(description=_("overage"))
    def overage(self, statement: Statement) -> str:
        return _listed({meter: line.overage for meter, line in statement.lines.items()})

    @admin.action(description=_("Download selected statements as CSV"), permissions=["view"])
    def download(self, request: HttpRequest, rows: QuerySet[Statement]) -> HttpResponse:
        return as_csv("statements", export.as_rows(statements.current(rows)))

    def download_one(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        get_object_or_404(Statement, pk=pk)
        return self.download(request, Statement.objects.filter(pk=pk))

    def get_urls(self) -> Any:
        view = self.admin_site.admin_view(self.download_one)
        return [path("<int:pk>/csv/", view, name="ratelimits_statement_csv"), *super().get_urls()]


def _listed(by_meter: dict[str, int]) -> str:
    rows = ((f"{units:,}", meter) for meter, units in by_meter.items() if units)
    return format_html_join("", '<div>{} <span class="quiet">{}</span></div>', rows) or "—"
