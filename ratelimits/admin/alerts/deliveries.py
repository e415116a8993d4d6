"""The outbox in the admin, and what the pages of alerts share with it."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.alerts.sending import send_now
from ratelimits.admin.base import PolicyAdmin
from ratelimits.models import Delivery
from ratelimits.reporting.alerts.sending import delivery


class ActedOn(PolicyAdmin):
    """Rows that are never edited. A row's page has the list's actions as buttons."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return []

    def offered(self, row: Any) -> list[str]:
        """The actions that make sense for the row as it is."""
        raise NotImplementedError

    def log_action(self, request: Any, rows: Iterable[Any], description: object) -> None:
        LogEntry.objects.log_actions(request.user.pk, rows, CHANGE, str(description))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if request.method != "POST":
            return super().change_view(request, object_id, *args, **kwargs)
        name, row = request.POST.get("action", ""), self.get_object(request, object_id)
        if name not in (self.actions or ()) or not self.has_change_permission(request, row):
            raise PermissionDenied
        if row is None:
            return HttpResponseRedirect(request.get_full_path())  # which says that it is gone
        rows = self.model.objects.filter(pk=row.pk)
        return self.act_once(request, rows, lambda: getattr(self, name)(request, rows))

    def page(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        names = self.offered(row) if self.has_change_permission(request, row) else []
        deleting = self.delete_action(self, request, self.model.objects.filter(pk=row.pk), row)
        return {
            "title": str(self.opts.verbose_name).capitalize(),
            "buttons": [(name, getattr(self, name).short_description) for name in names],
            "deletable": deleting.allowed() and not deleting.obstacles(),
        }


@admin.register(Delivery)
class DeliveryAdmin(ActedOn):
    list_display = ("title", "to", "outcome", "created_at")
    list_filter = ("state", "channel")
    search_fields = ("title", "recipients", "destination_name")
    actions = ("retry",)

    @admin.display(description=_("to"))
    def to(self, row: Delivery) -> str:
        return row.to

    @admin.display(description=_("state"), ordering="state")
    def outcome(self, row: Delivery) -> str:
        return ": ".join(filter(None, (row.get_state_display(), row.error)))

    @admin.action(description=_("Retry now"), permissions=["change"])
    def retry(self, request: HttpRequest, chosen: QuerySet[Delivery]) -> None:
        stuck = list(chosen.filter(state__in=delivery.RETRIABLE))
        rows = Delivery.objects.filter(pk__in=[row.pk for row in stuck])
        if not delivery.retry(rows):
            words = _("Only a delivery that has failed or is waiting can be retried.")
            self.message_user(request, words, messages.WARNING)
            return
        self.log_action(request, stuck, _("Retry now"))
        send_now(request, rows)

    def offered(self, row: Delivery) -> list[str]:
        return ["retry"] if row.state in delivery.RETRIABLE else []
