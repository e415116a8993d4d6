"""In a flood, alerts share one incident, so that a channel that pages does not page for each."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from django.db.models import QuerySet

from ratelimits.models import Alert, Delivery
from ratelimits.reporting.alerts import events
from ratelimits.reporting.alerts.channels import kinds
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.sending import messages
from ratelimits.reporting.alerts.sending.messages import Message
from ratelimits.reporting.alerts.sending.recipients import Recipient

_SITE_WIDE = (Alert.Kind.OUTAGE, Alert.Kind.SURGE)  # these always get an incident of their own
_HOUR = timedelta(hours=1)


def messages_for(
    to: Recipient, news: Sequence[tuple[Alert, Event]], now: datetime
) -> Iterator[tuple[Message, list[Alert]]]:
    """What a channel that follows alerts is sent of these steps, each with the alerts it is of."""
    most = kinds()[to.channel].most_incidents
    sharing = set() if most is None else _sharing(to, [alert for alert, _ in news], most, now)
    yield from ((messages.of(a, event), [a]) for a, event in news if a.pk not in sharing)
    if shared := [alert for alert, _ in news if alert.pk in sharing]:
        alarming = any(event in events.ALARMS for alert, event in news if alert.pk in sharing)
        if event := Event.OPENED if alarming else _step_of_all(to):
            latest = _shared(to).first()
            yield messages.flood(shared, event, latest.data["key"] if latest else None), shared


def _sharing(to: Recipient, alerts: list[Alert], most: int, now: datetime) -> set[int]:
    """An alert stays in the incident that it was first sent in."""
    own = _heard(to).exclude(data__has_key=messages.SHARED)
    sharing, alone = (
        set(sent.filter(alerts__in=alerts).values_list("alerts", flat=True))
        for sent in (_shared(to), own)
    )
    room = most - own.filter(event=Event.OPENED, created_at__gt=now - _HOUR).count()
    known = sharing | alone
    new = [alert.pk for alert in alerts if alert.pk not in known and alert.kind not in _SITE_WIDE]
    return sharing.union(new[max(room, 0) :])


def _step_of_all(to: Recipient) -> Event | None:
    """The shared incident is acknowledged once no alert in it is open, and ends with the last."""
    states = set(_shared(to).order_by().values_list("alerts__state", flat=True).distinct())
    if Alert.State.OPEN in states:
        return None
    return Event.ACKNOWLEDGED if states - {Alert.State.RESOLVED, None} else Event.RESOLVED


def _heard(to: Recipient) -> QuerySet[Delivery]:
    sent = Delivery.objects.filter(destination_id=to.destination_id, recipients=to.recipients)
    return sent.exclude(state=Delivery.State.CANCELLED, attempts=0)


def _shared(to: Recipient) -> QuerySet[Delivery]:
    return _heard(to).filter(data__has_key=messages.SHARED)
