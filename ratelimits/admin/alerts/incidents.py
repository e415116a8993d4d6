"""Alerts in the admin: read, acknowledged, snoozed and resolved."""

from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.db.models import Count, Prefetch, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimits.admin.alerts.deliveries import ActedOn
from ratelimits.admin.editing.deleting import Delete
from ratelimits.admin.insight.access import client_url
from ratelimits.models import Alert, Delivery
from ratelimits.models.history import now
from ratelimits.preview.effect import some_of
from ratelimits.reporting.alerts import states
from ratelimits.reporting.alerts.sending.messages import facts


def _handling(name: str, description: Any, step: Callable[..., list[Alert]]) -> Any:
    @admin.action(description=description, permissions=["change"])
    def action(self: "AlertAdmin", request: Any, chosen: QuerySet[Alert]) -> None:
        rows = Alert.objects.filter(pk__in=list(chosen.values_list("pk", flat=True)))
        moved = step(rows, request.user.get_username(), now())
        if count := len(moved):
            self.log_action(request, moved, description)
            words = ngettext("%(action)s: %(count)d alert.", "%(action)s: %(count)d alerts.", count)
            self.message_user(request, words % {"action": description, "count": count})
        left = rows.exclude(pk__in=[alert.pk for alert in moved])
        for state, count in left.values_list("state").annotate(Count("pk")).order_by():
            words = ngettext(
                "%(count)d alert was %(state)s already, so nothing changed there.",
                "%(count)d alerts were %(state)s already, so nothing changed there.",
                count,
            )
            words %= {"count": count, "state": Alert.State(state).label.lower()}
            self.message_user(request, words, messages.WARNING)

    action.__name__ = name
    return action


def _snoozing(name: str, description: Any, length: timedelta) -> Any:
    return _handling(name, description, lambda a, by, at: states.snooze(a, by, at, at + length))


class DeleteAlerts(Delete):
    def obstacles(self) -> list[str]:
        live = [str(alert) for alert in self.doomed if alert.live]
        words = _(
            "The cause of these alerts goes on, so deleting them would only open them again, with "
            "new messages. Until it stops, keep them resolved or snoozed: %(titles)s"
        )
        return [words % {"titles": some_of(live, len(live))}] if live else super().obstacles()


@admin.register(Alert)
class AlertAdmin(ActedOn):
    list_display = ("title", "rule", "state", "opened_at", "delivery")
    delete_action = DeleteAlerts
    list_select_related = ("rule",)
    list_filter = ("state", "kind", "rule")
    search_fields = ("title",)
    actions = ("acknowledge", "snooze_hour", "snooze_day", "snooze_week", "resolve")

    acknowledge = _handling("acknowledge", _("Acknowledge"), states.acknowledge)
    snooze_hour = _snoozing("snooze_hour", _("Snooze for an hour"), timedelta(hours=1))
    snooze_day = _snoozing("snooze_day", _("Snooze for a day"), timedelta(days=1))
    snooze_week = _snoozing("snooze_week", _("Snooze for a week"), timedelta(weeks=1))
    resolve = _handling("resolve", _("Resolve"), states.resolve)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alert]:
        sent = Delivery.objects.defer("body", "data").order_by("created_at")
        return super().get_queryset(request).prefetch_related(Prefetch("deliveries", sent))

    @admin.display(description=_("delivery"))
    def delivery(self, alert: Alert) -> str:
        if alert.news:
            return str(_("Waiting for the next digest"))
        latest = {(d.channel, d.destination_id, d.recipients): d for d in alert.deliveries.all()}
        names = defaultdict(list)
        for delivery in latest.values():
            names[delivery.get_state_display()].append(delivery.to)
        outcomes = (f"{state}: {some_of(to, len(to))}" for state, to in sorted(names.items()))
        return "; ".join(outcomes) or str(_("Nobody was told"))

    def offered(self, row: Alert) -> list[str]:
        if row.state not in states.UNRESOLVED:
            return []
        may_acknowledge = row.state in states.ACKNOWLEDGE.sources
        return [name for name in self.actions if name != "acknowledge" or may_acknowledge]

    def page(self, request: HttpRequest, row: Alert) -> dict[str, Any]:
        request.current_app = self.admin_site.name
        own = {"facts": facts(row), "deliveries": row.deliveries.all()}
        return super().page(request, row) | own | {"history_url": client_url(request, row.subject)}
