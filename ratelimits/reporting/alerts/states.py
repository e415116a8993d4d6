"""An alert's states, the steps between them, and what follows from each step.

                 acknowledge          snooze
        OPEN  --------------->  ACKNOWLEDGED  <---------->  SNOOZED  -- wake -->  OPEN
        any of them  -- resolve -->  RESOLVED  -- reopen -->  OPEN, or SNOOZED while that lasts

Nothing else writes `Alert.state`.
"""

from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.db import transaction
from django.db.models import Case, QuerySet, Value, When
from django.dispatch import Signal

from ratelimits.models import Alert
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.sending import outbox
from ratelimits.reporting.alerts.wording import line
from ratelimits.signals import alert_opened, alert_resolved

State, News = Alert.State, Alert.News
UNRESOLVED = (State.OPEN, State.ACKNOWLEDGED, State.SNOOZED)


class Step(NamedTuple):
    sources: tuple[str, ...]
    target: str
    event: Event | None = None  # for the channels that follow the alert
    silences: bool = False  # its messages that have not gone yet are dropped


ACKNOWLEDGE = Step((State.OPEN, State.SNOOZED), State.ACKNOWLEDGED, Event.ACKNOWLEDGED)
SNOOZE = Step(UNRESOLVED, State.SNOOZED, Event.SNOOZED, silences=True)
RESOLVE = Step(UNRESOLVED, State.RESOLVED, Event.RESOLVED, silences=True)
END = Step(UNRESOLVED, State.RESOLVED, Event.RESOLVED)
WAKE = Step((State.SNOOZED,), State.OPEN)
ESCALATE = Step((State.OPEN, State.ACKNOWLEDGED, State.RESOLVED), State.OPEN)
REOPEN = Step((State.RESOLVED,), State.OPEN, Event.OPENED)
REOPEN_SNOOZED = Step((State.RESOLVED,), State.SNOOZED)


def acknowledge(alerts: QuerySet[Alert], by: str, now: datetime) -> list[Alert]:
    return _take(ACKNOWLEDGE, alerts, now, handled_by=line(by, 150), snoozed_until=None)


def snooze(alerts: QuerySet[Alert], by: str, now: datetime, until: datetime) -> list[Alert]:
    return _take(SNOOZE, alerts, now, handled_by=line(by, 150), snoozed_until=until)


def resolve(alerts: QuerySet[Alert], by: str, now: datetime) -> list[Alert]:
    """By staff. It stays `live` for as long as its cause goes on."""
    fields = {"handled_by": line(by, 150), "snoozed_until": None, "resolved_at": now}
    return _take(RESOLVE, alerts, now, **fields)


def end(alerts: QuerySet[Alert], now: datetime) -> None:
    """Its cause has stopped."""
    _take(END, alerts, now, resolved_at=now, live=None)
    alerts.filter(state=State.RESOLVED, live=True).update(live=None)


def wake(alerts: QuerySet[Alert], now: datetime) -> None:
    rested = alerts.filter(snoozed_until__lte=now)
    _take(WAKE, rested, now, news=_unless_untold(News.STILL), snoozed_until=None, handled_by="")


def escalate(alerts: QuerySet[Alert], now: datetime) -> None:
    """It has got worse. Staff hear of that, unless they have snoozed it."""
    calm = alerts.filter(escalated=False)
    news = _unless_untold(News.WORSE)
    _take(ESCALATE, calm, now, escalated=True, news=news, resolved_at=None, handled_by="")
    calm.update(escalated=True)


def reopen(alerts: QuerySet[Alert], now: datetime) -> None:
    """Its cause is back. Whoever had taken it up has not taken up this."""
    back = {"live": True, "resolved_at": None, "escalated": False}
    _take(REOPEN_SNOOZED, alerts.filter(snoozed_until__gt=now), now, **back)
    _take(REOPEN, alerts, now, _unless_untold(""), snoozed_until=None, handled_by="", **back)


def opened(alerts: Iterable[Alert]) -> None:
    """For whoever has just created these."""
    _signal(alert_opened, alerts)


def _unless_untold(news: str) -> Case:
    return Case(When(told_at=None, then=Value(News.NEW)), default=Value(news))


def _take(
    step: Step, alerts: QuerySet[Alert], now: datetime, news: object = "", **fields: object
) -> list[Alert]:
    """Move those that the step is open to, once, however many processes try, and return them."""
    with outbox.locked(alerts.filter(state__in=step.sources)) as movable:
        if not (before := dict(movable.values_list("pk", "state"))):
            return []
        rows = Alert.objects.filter(pk__in=list(before))
        rows.update(state=step.target, news=news, **fields)
        moved = list(rows.prefetch_related("rule"))
        if step.silences:
            outbox.withdraw(moved)
        if step.event:
            outbox.tell_followers(moved, step.event, now)
        if step.target == State.RESOLVED:
            _signal(alert_resolved, moved)
        else:
            opened(alert for alert in moved if before[alert.pk] == State.RESOLVED)
    return moved


def _signal(signal: Signal, alerts: Iterable[Alert]) -> None:
    for alert in alerts:  # robustly: a site's receiver must not keep staff from being told
        transaction.on_commit(partial(signal.send_robust, Alert, alert=alert), Alert.objects.db)
