"""Sending from the admin, in the request, so that staff see how each message fared."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from ratelimits.admin.base import PolicyAdmin
from ratelimits.models import Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts.sending import delivery, outbox
from ratelimits.reporting.alerts.sending.recipients import Recipient

_MOST_REPORTED = 10
_OUTCOMES: dict[str, tuple[Any, int]] = {
    Delivery.State.SENT: (_("Sent to %(to)s."), messages.SUCCESS),
    Delivery.State.FAILED: (_("Not sent to %(to)s. %(error)s"), messages.ERROR),
    Delivery.State.CANCELLED: (_("Not sent to %(to)s. %(error)s"), messages.WARNING),
}
_PENDING = (_("Not sent to %(to)s yet; it waits in the outbox. %(error)s"), messages.WARNING)


def send_now(request: HttpRequest, rows: QuerySet[Delivery]) -> None:
    delivery.deliver(rows)
    worst_first = sorted(rows.defer("body"), key=lambda row: row.state == Delivery.State.SENT)
    for row in worst_first[:_MOST_REPORTED]:
        words, level = _OUTCOMES.get(row.state, _PENDING)
        messages.add_message(request, level, words % {"to": row.to, "error": row.error})
    if rest := worst_first[_MOST_REPORTED:]:
        sent = sum(row.state == Delivery.State.SENT for row in rest)
        words = _("Of %(count)d more, %(sent)d went.") % {"count": len(rest), "sent": sent}
        level = messages.SUCCESS if sent == len(rest) else messages.WARNING
        messages.add_message(request, level, words)


class SendsTests(PolicyAdmin):
    """Has a "Send a test" button on each row's page."""

    change_form_template = "admin/ratelimits/sends_tests.html"

    def test_recipients(self, row: Any) -> list[Recipient]:
        """Those of a row as it was saved, or with None those of the list's own button."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self.send_test))
        name = f"ratelimits_{self.opts.model_name}_test"
        mine = [path("test/", view, name=name), path("<int:pk>/test/", view, name=name)]
        return mine + super().get_urls()

    def send_test(self, request: Any, pk: int | None = None) -> HttpResponse:
        row = None if pk is None else self.get_object(request, str(pk))
        if not self.has_change_permission(request, row):
            raise PermissionDenied
        if pk is not None and row is None:
            raise Http404
        if to := self.test_recipients(row):
            test = partial(outbox.queue_test, to, request.user.get_username(), now())
            rows = self.model.objects.filter(pk=pk)
            self.act_once(request, rows, lambda: send_now(request, test()))
        else:
            self.message_user(request, _("There is no recipient to send to."), messages.ERROR)
        page, args = ("change", [pk]) if row else ("changelist", [])
        return HttpResponseRedirect(self.url(f"{self.opts.model_name}_{page}", *args))
