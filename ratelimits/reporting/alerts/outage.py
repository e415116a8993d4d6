"""Telling staff that Redis is down, and that it is back, with neither Redis nor Celery.

Every process that sees the outage keeps one shared alert's `seen_at` fresh. The outage is over
when none has done so for a while.
"""

import contextlib
import logging
import time
from datetime import timedelta

from django.db import DatabaseError, IntegrityError, transaction
from django.utils.translation import gettext as _

from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import Alert, AlertRule, Delivery
from ratelimits.models.history import moment, now
from ratelimits.models.writing import giving_way
from ratelimits.reporting.alerts import incidents, states
from ratelimits.reporting.alerts.incidents import Finding
from ratelimits.reporting.alerts.sending import delivery, outbox
from ratelimits.reporting.alerts.wording import site_language, when
from ratelimits.reporting.notices import notices

ALERT_AFTER = 2.0  # seconds of outage
_REPORT_EVERY = 2.0
_STEADY = timedelta(seconds=5)
_FLAPPING = timedelta(minutes=15)  # an outage this soon after the last must stay away for longer:
_STEADY_AFTER_FLAPPING = timedelta(minutes=5)
_ABANDONED = timedelta(seconds=30)  # longer than a process that is busy sending stays silent


class Watch:
    def __init__(self) -> None:
        self._server = store().server
        self._involved = False  # in an outage whose end has not been told yet
        self._reported = -_REPORT_EVERY
        if self._server:
            runtime.every(0.25, self._in_background, may_block=True)

    def _in_background(self) -> None:
        if not (self._involved or self._down_for()):
            return
        if time.monotonic() - self._reported < _REPORT_EVERY:
            return
        self._reported = time.monotonic()
        try:
            with giving_way():
                self.look()
        except DatabaseError as error:
            message = "Staff cannot be told of the Redis outage, since SQL fails too (%s)."
            notices().log(logging.ERROR, message, type(error).__name__)

    def _down_for(self) -> float:
        """Seconds, once they are enough to count as an outage; else 0."""
        since = self._server and self._server.down_since
        return seconds if since and (seconds := time.time() - since) >= ALERT_AFTER else 0

    def look(self) -> None:
        if self._server and (seconds := self._down_for()):
            self._involved = True
            report(self._server.reason, seconds)
        elif self._involved and not (self._server and self._server.down_since):
            _end_if_steady(_STEADY)
        if self._involved:
            self._involved = _tell()


watch = runtime.part(Watch)


def report(reason: str, seconds: float) -> None:
    """Open the outage's alert, or note that the outage goes on."""
    outages = Alert.objects.filter(kind=Alert.Kind.OUTAGE)
    if outages.filter(live=True).update(seen_at=now()):
        return
    again = outages.filter(seen_at__gt=now() - _FLAPPING).exists()
    with site_language():
        finding = Finding(
            AlertRule(kind=Alert.Kind.OUTAGE),  # one topic, whether or not a rule refines it
            _("OUTAGE: the rate limiter has lost Redis again")
            if again
            else _("OUTAGE: the rate limiter has lost Redis"),
            [(_("Cause"), reason), (_("Meanwhile"), _meanwhile())],
            since=moment(clock.now() - seconds),
            escalated=again,
        )
    alert = finding.alert(now())
    alert.rule = AlertRule.objects.filter(kind=Alert.Kind.OUTAGE, enabled=True).first()
    # Another process may have just opened it.
    with contextlib.suppress(IntegrityError), transaction.atomic(outages.db):
        alert.save()
        states.opened([alert])


def _meanwhile() -> str:
    return {
        "local": _("Requests are served, and each process limits to its share."),
        "allow": _("Requests are served with no limit."),
        "refuse": _("Requests are refused with 503."),
    }[conf().ON_OUTAGE]


def end_if_abandoned() -> None:
    """For the periodic run: end an outage that the processes which saw it did not live to end."""
    if Alert.objects.filter(kind=Alert.Kind.OUTAGE, live=True).exists():
        try:
            store().command("SET", store().key("writable"), 1, "PX", 1000)
        except Unavailable as failure:
            report(str(failure), 0)
        else:
            _end_if_steady(_ABANDONED)


def _end_if_steady(steady: timedelta) -> None:
    live = Alert.objects.filter(kind=Alert.Kind.OUTAGE, live=True)
    alert = live.first()
    if not alert or now() - alert.seen_at < (_STEADY_AFTER_FLAPPING if alert.escalated else steady):
        return
    with site_language():
        title = _("Recovered: the rate limiter has Redis back")
        details = [*alert.details[:1], [_("Last seen down"), when(alert.seen_at)]]
    row = Alert.objects.filter(pk=alert.pk)
    with transaction.atomic(row.db):
        if row.filter(live=True, seen_at=alert.seen_at).update(title=title, details=details):
            states.end(row, now())
            row.update(news=Alert.News.OVER)


def _tell() -> bool:
    """Send what there is to say of outages, and return whether there may be more."""
    outages = Alert.objects.filter(kind=Alert.Kind.OUTAGE)
    incidents.remind(outages, now())
    outbox.announce(outages, now())
    messages = Delivery.objects.filter(alerts__kind=Alert.Kind.OUTAGE)
    delivery.deliver(messages)
    waiting = messages.filter(state=Delivery.State.WAITING)
    return outages.filter(live=True).exists() or waiting.exists()
