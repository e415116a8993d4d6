"""The account's statements, as pages and as CSV."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimits.core.grants.rights import Grant
from ratelimits.models import Account, Statement
from ratelimits.portal.pages import page, show
from ratelimits.reporting.billing.export import as_rows
from ratelimits.views.downloads import as_csv

_PER_PAGE = 24


@page()
def index(request: HttpRequest, grant: Grant) -> HttpResponse:
    running = grant.account.statement()
    earlier = grant.account.statements.filter(starts_at__lt=running.starts_at)
    past = Paginator(earlier, _PER_PAGE).get_page(request.GET.get("page"))
    rows = [] if past.has_previous() else [running]
    rows += [row if row.closed else grant.account.statement(row.starts_at) for row in past]
    return show(request, grant, "statements", _("Statements"), rows=rows, past=past)


@page()
def detail(request: HttpRequest, grant: Grant, pk: int | None = None) -> HttpResponse:
    statement = _find(grant.account, pk)
    return show(request, grant, "statement", _("Statement"), statement=statement)


@page()
def download(request: HttpRequest, grant: Grant, pk: int | None = None) -> HttpResponse:
    statement = _find(grant.account, pk)
    first_day = statement.starts_at.astimezone(timezone.get_current_timezone()).date()
    return as_csv(f"{statement.slug}-{first_day}", as_rows([statement]))


def _find(account: Account, pk: int | None) -> Statement:
    """With no id, the one that is running."""
    if pk is None:
        return account.statement()
    return account.statement(at=get_object_or_404(account.statements, pk=pk).starts_at)
