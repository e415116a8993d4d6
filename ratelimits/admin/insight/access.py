"""Who may see and do what on these pages."""

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest

from ratelimits.admin.editing.pages import may, may_view, url_on
from ratelimits.reporting.usage.reports.clients import Client, is_subject
from ratelimits.subjects import Kind


def may_open(request: HttpRequest, subject: str) -> bool:
    """Whoever may see an account may see its use."""
    return may(request, "view_usage") or (
        Kind.ACCOUNT.holds(subject) and may_view(request, "account")
    )


def open_client(request: HttpRequest, subject: str) -> Client:
    if not may_open(request, subject):
        raise PermissionDenied
    if not is_subject(subject):
        raise Http404
    return Client.find(subject)


def client_url(request: HttpRequest, subject: str) -> str:
    """Empty if the subject has no page, or none for this user."""
    if not (is_subject(subject) and may_open(request, subject)):
        return ""
    return url_on(request.current_app, "client", subject)
