"""Sending what waits in the outbox: claimed, so that it goes once, and retried until it has."""

import logging
import random
import time
from datetime import timedelta

from django.db.models import F, Max, Min, Q, QuerySet
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.models import AlertChannel, Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts.channels import Channel, Undelivered, kinds
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.sending import recipients
from ratelimits.reporting.alerts.wording import line

logger = logging.getLogger("ratelimits")
State = Delivery.State

UNSENT = Q(state__in=(State.WAITING, State.SENDING))
RETRIABLE = (State.FAILED, State.WAITING)
_FIRST_WAIT, _LONGEST_WAIT = 15, 300
_random = random.SystemRandom()
_CLAIM = timedelta(minutes=5)  # a sender that has not reported by then is taken to have died
# A run starts no message after these; the next run goes on.
_SECONDS_A_DESTINATION, _SECONDS_A_RUN = 10, 60


def deliver(only: QuerySet[Delivery] | None = None) -> int:
    """Send what is due, and return how many went. Each destination has a queue of its own."""
    unsent = (Delivery.objects.all() if only is None else only).filter(UNSENT)
    queues = unsent.values_list("for_staff", "channel", "destination_id")
    sent, deadline = 0, time.monotonic() + _SECONDS_A_RUN
    for for_staff, kind, destination, _due in queues.annotate(due=Min("due_at")).order_by(
        "-for_staff", "due", "channel"
    ):
        if time.monotonic() > deadline:
            break
        queue = unsent.filter(for_staff=for_staff, channel=kind, destination_id=destination)
        sent += _send(kinds().get(kind) or Channel(), queue.order_by("created_at"))
    return sent


def retry(deliveries: QuerySet[Delivery]) -> int:
    """Make those that failed or are waiting due now, and return how many they are."""
    return deliveries.filter(state__in=RETRIABLE).update(state=State.WAITING, due_at=now())


def _send(channel: Channel, queue: QuerySet[Delivery]) -> int:
    sent, deadline = 0, time.monotonic() + _SECONDS_A_DESTINATION
    for delivery in (queue if channel.in_order else queue.filter(due_at__lte=now()))[:500]:
        if time.monotonic() > deadline:
            break
        outcome = _attempt(channel, delivery) if _claim(delivery) else State.WAITING
        if outcome == State.WAITING and channel.in_order:
            break
        sent += outcome == State.SENT
    return sent


def _claim(delivery: Delivery) -> bool:
    due = Delivery.objects.filter(UNSENT, pk=delivery.pk, due_at__lte=now())
    return bool(due.update(state=State.SENDING, due_at=now() + _CLAIM, attempts=F("attempts") + 1))


def _attempt(channel: Channel, delivery: Delivery) -> str:
    row = Delivery.objects.filter(pk=delivery.pk)
    if channel.follows_alerts and _overtaken(delivery):
        row.update(state=State.CANCELLED, error=_("Later news of its alert has been sent."))
        return State.CANCELLED
    _keep_pace(channel, delivery)
    try:
        _hand_over(channel, delivery)
    except Undelivered as failure:
        return _note(failure, channel, delivery)
    row.update(state=State.SENT, error="", sent_at=now())
    return State.SENT


def _same_destination(delivery: Delivery) -> QuerySet[Delivery]:
    return Delivery.objects.filter(channel=delivery.channel, destination_id=delivery.destination_id)


def _overtaken(delivery: Delivery) -> bool:
    """An opening that was retried after its end would leave the receiver's incident open."""
    later = _same_destination(delivery).filter(
        created_at__gt=delivery.created_at, recipients=delivery.recipients, state=State.SENT
    )
    incident = delivery.data.get("key")
    return bool(incident) and later.filter(data__key=incident).exists()


def _keep_pace(channel: Channel, delivery: Delivery) -> None:
    pace = timedelta(seconds=channel.pace)
    recent = _same_destination(delivery).filter(sent_at__range=(now() - pace, now()))
    if pace and (last := recent.aggregate(at=Max("sent_at"))["at"]):
        time.sleep(max((last + pace - now()).total_seconds(), 0))


@sensitive_variables()
def _hand_over(channel: Channel, delivery: Delivery) -> None:
    """Whatever a channel raises, what leaves here is an Undelivered with no secret in it."""
    if delivery.channel not in kinds():
        raise Undelivered(_("Its kind of channel is not installed in the process that sends."))
    to = recipients.locate(delivery)
    try:
        channel.send(delivery, to)
    except Undelivered as failure:
        reason = str(failure)
        for secret in filter(None, (to.url, to.secret)):
            reason = reason.replace(secret, "…")
        raise Undelivered(reason, failure.permanent, failure.wait, failure.gone) from None
    except Exception as error:  # a fault in one channel must not stop the others
        words = _("The channel's code raised %(error)s.")  # whose text may well quote the URL
        raise Undelivered(words % {"error": type(error).__name__}) from None


def _note(failure: Undelivered, channel: Channel, delivery: Delivery) -> str:
    attempts, error = delivery.attempts + 1, line(failure, 250)
    if failure.gone and _disable(delivery):
        error = f"{error} {_('The channel is now disabled.')}"
    # A test that waited would hold back real alerts, and arrive when nobody expects it.
    last = failure.permanent or delivery.event == Event.TEST or attempts >= channel.max_attempts
    state = State.FAILED if last else State.WAITING
    wait = timedelta(seconds=failure.wait or _backoff(attempts))
    Delivery.objects.filter(pk=delivery.pk).update(state=state, error=error, due_at=now() + wait)
    logger.warning("An alert was not delivered by %s. %s", delivery.channel, error)
    return state


def _backoff(attempts: int) -> float:
    """Cut by up to a quarter at random, so that senders who failed together come back apart."""
    return min(_FIRST_WAIT << (attempts - 1), _LONGEST_WAIT) * _random.uniform(0.75, 1)


def _disable(delivery: Delivery) -> bool:
    channel = AlertChannel.objects.filter(pk=delivery.destination_id or 0, enabled=True).first()
    if channel:
        channel.enabled = False
        channel.save(update_fields=["enabled"])
    return channel is not None
