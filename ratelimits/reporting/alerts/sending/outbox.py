"""Filling the outbox: any message for any recipient, and the news of alerts."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import transaction
from django.db.models import Count, F, Max, Q, QuerySet, prefetch_related_objects

from ratelimits.models import Account, Alert, AlertChannel, Controls, Delivery
from ratelimits.reporting.alerts import events
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.sending import flood, messages, recipients
from ratelimits.reporting.alerts.sending.messages import Message
from ratelimits.reporting.alerts.sending.recipients import Recipient
from ratelimits.reporting.alerts.wording import site_language
from ratelimits.subjects import Kind, Subject

logger = logging.getLogger("ratelimits")
News, State = Alert.News, Delivery.State
Steps = dict[Recipient, list[tuple[Alert, Event]]]
Link = Delivery.alerts.through
_MOST_MESSAGES, _WITHIN = 3, timedelta(minutes=10)  # of one chronic rule
_TICK = timedelta(microseconds=1)


class Letter(NamedTuple):
    to: Recipient
    message: Message
    alerts: Sequence[Alert] = ()


def queue(letters: Iterable[Letter], now: datetime) -> QuerySet[Delivery]:
    """Store them for `delivery.deliver()`, as part of the caller's transaction."""
    if not (letters := list(letters)):
        return Delivery.objects.none()
    # The time of each is its place in the queue, so none may equal or precede an earlier one's.
    last = Delivery.objects.aggregate(at=Max("created_at"))["at"]
    first = max(now, last + _TICK) if last else now
    rows = [
        Delivery(**to._asdict(), **message._asdict(), created_at=first + n * _TICK, due_at=now)
        for n, (to, message, _alerts) in enumerate(letters)
    ]
    Delivery.objects.bulk_create(rows, batch_size=1000)
    links = [
        Link(delivery_id=row.pk, alert_id=alert.pk)
        for row, letter in zip(rows, letters, strict=True)
        for alert in letter.alerts
    ]
    Link.objects.bulk_create(links, batch_size=5000)
    return Delivery.objects.filter(pk__in=[row.pk for row in rows])


def queue_test(to: Iterable[Recipient], by: str, now: datetime) -> QuerySet[Delivery]:
    message = messages.test(by)
    return queue((Letter(recipient, message) for recipient in to), now)


def unhurried(now: datetime) -> QuerySet[Alert]:
    """All alerts but those of chronic rules that have said enough lately. Theirs gather into a
    digest, so a stream of new addresses cannot make a message on every run.

    A first message waits only for other first messages, never for repeats and reminders.
    """
    held = Q(rule__in=_busy("first_told_at", now), news=News.NEW)
    held |= Q(rule__in=_busy("told_at", now)) & ~Q(news=News.NEW)
    return Alert.objects.exclude(held)


def _busy(told: str, now: datetime) -> list[int]:
    lately = Alert.objects.filter(Q((f"{told}__gt", now - _WITHIN)), kind=Alert.Kind.CHRONIC)
    runs = lately.values_list("rule").annotate(Count(told, distinct=True)).order_by()
    return [rule for rule, count in runs if rule and count >= _MOST_MESSAGES]


@contextmanager
def locked(alerts: QuerySet[Alert]) -> Iterator[QuerySet[Alert]]:
    """A transaction that holds these alerts. Yields those that still match once it does.

    They are locked by a write, which works on SQLite too, and by their ids alone: locking through
    any other index can deadlock on MariaDB.
    """
    ids = list(alerts.values_list("pk", flat=True))
    with transaction.atomic(alerts.db) if ids else nullcontext():
        Alert.objects.filter(pk__in=ids).update(state=F("state"))
        yield alerts.filter(pk__in=ids)


def announce(alerts: QuerySet[Alert], now: datetime) -> None:
    """Queue whatever is yet to be told of these alerts, once, however many processes try."""
    untold = alerts.filter(news__in=News.values)
    with locked(untold) as mine, site_language():
        if not (news := list(mine.order_by("pk"))):
            return
        prefetch_related_objects(news, "rule__channels")
        told = Alert.objects.filter(pk__in=[alert.pk for alert in news])
        told.filter(news=News.NEW).update(first_told_at=now)
        told.update(news="", told_at=now)
        news.sort(key=lambda alert: alert.news != News.NEW)
        queue((*_to_staff(news, now), *_to_contacts(news)), now)
    logger.warning("Alert (1 of %d): %s", len(news), news[0].title)


def _to_staff(news: Sequence[Alert], now: datetime) -> Iterator[Letter]:
    """People get one message for each kind of alert, and programs one for each alert."""
    reached = {rule: recipients.of_rule(rule) for rule in {alert.rule for alert in news}}
    groups: dict[tuple[Recipient, str], list[Alert]] = defaultdict(list)
    steps: Steps = defaultdict(list)
    for alert in news:
        for to in reached[alert.rule]:
            if not to.follows_alerts:
                groups[to, alert.kind].append(alert)
            elif alert.news != News.OVER:  # they were told of that as it was resolved
                steps[to].append((alert, events.OF_NEWS[alert.news]))
    for (to, _), group in groups.items():
        event = events.OF_NEWS[group[0].news]
        message = messages.digest(group, event) if group[1:] else messages.of(group[0], event)
        yield Letter(to, message, group)
    yield from _to_followers(steps, now)


def _to_followers(steps: Steps, now: datetime) -> Iterator[Letter]:
    for to, news in steps.items():
        yield from (Letter(to, *each) for each in flood.messages_for(to, news, now))


def _to_contacts(news: Sequence[Alert]) -> Iterator[Letter]:
    wanted = [a for a in news if a.rule and a.rule.tell_contact and a.news != News.STILL]
    if wanted and Controls.load().email_customers:  # which tells them of their quotas already
        return
    ids = {Subject(alert.subject).id for alert in wanted if Kind.ACCOUNT.holds(alert.subject)}
    contacts: dict[str, str] = {
        account.subject: account.contact_email for account in Account.objects.filter(pk__in=ids)
    }
    for alert in wanted:
        if email := contacts.get(alert.subject):
            to = Recipient(recipients.EMAIL, email, for_staff=False)
            yield Letter(to, messages.for_contact(alert), [alert])


def tell_followers(alerts: Sequence[Alert], event: Event, now: datetime) -> None:
    """Tell the channels that follow alerts, and may have heard of these, of their next step.

    They are found by what they were sent, since a rule may have been edited or deleted since.
    """
    following = {
        (to.destination_id, to.recipients): to
        for channel in AlertChannel.objects.filter(enabled=True)
        for to in recipients.of_channel(channel)
        if to.follows_alerts
    }
    by_pk = {alert.pk: alert for alert in alerts}
    heard = (
        Delivery.objects.filter(alerts__in=by_pk, destination_id__in=[pk for pk, _ in following])
        .exclude(state=State.CANCELLED, attempts=0)
        .values_list("alerts", "destination_id", "recipients")
        .order_by("alerts")
    )
    steps: Steps = defaultdict(list)
    for pk, channel, name in dict.fromkeys(heard):
        if to := following.get((channel, name)):
            steps[to].append((by_pk[pk], event))
    with site_language():
        queue(_to_followers(steps, now), now)


def withdraw(alerts: Sequence[Alert]) -> None:
    """Cancel staff's waiting alarms about these, unless they speak of a pressing alert too."""
    waiting = Delivery.objects.filter(state=State.WAITING, for_staff=True, event__in=events.ALARMS)
    needless = waiting.filter(alerts__in=alerts).exclude(
        alerts__state__in=(Alert.State.OPEN, Alert.State.ACKNOWLEDGED)
    )
    waiting.filter(pk__in=set(needless.values_list("pk", flat=True))).update(state=State.CANCELLED)
