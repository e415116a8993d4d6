"""Telling customers, and the site's own systems, of each milestone once. Both are off at first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimits.engine import clock
from ratelimits.engine.counters import COST
from ratelimits.models import Account, AlertChannel, Controls, Credit, Milestone, Run
from ratelimits.models.history import moment
from ratelimits.policy.callers import calendar_of
from ratelimits.reporting.alerts.sending import messages, outbox, recipients
from ratelimits.reporting.alerts.sending.outbox import Letter
from ratelimits.reporting.alerts.sending.recipients import Recipient
from ratelimits.reporting.billing.milestones import Reached, reached
from ratelimits.reporting.usage.upserts import chunks


def tell_customers() -> None:
    """Queue the messages for `delivery.deliver()`."""
    channels = AlertChannel.objects.filter(enabled=True, customer_events=True)
    systems = [to._replace(for_staff=False) for c in channels for to in recipients.of_channel(c)]
    by_email, now = Controls.load().email_customers, moment(clock.now())
    if not (systems or by_email):
        return
    Milestone.objects.filter(until__lte=now).delete()
    for some in chunks(list(reached(now))):
        if _untold(some):
            with Run.lock(), translation.override(settings.LANGUAGE_CODE):
                _tell(_untold(some), systems, by_email, now)


def _untold(found: Sequence[Reached]) -> list[Reached]:
    stored = Milestone.objects.filter(digest__in=[each.digest for each in found])
    told = set(stored.values_list("digest", flat=True))
    return [each for each in found if each.digest not in told]


def _tell(news: list[Reached], systems: list[Recipient], by_email: bool, now: datetime) -> None:
    accounts = Account.objects.in_bulk(each.account_id for each in news)
    news = [each for each in news if each.account_id in accounts]
    Milestone.objects.bulk_create(
        Milestone(account_id=each.account_id, digest=each.digest, until=each.until) for each in news
    )
    credits = Counter[tuple[int, str]]()  # left, by account and meter
    for credit in Credit.objects.filter(account__in=accounts).unspent():
        credits[credit.account_id, credit.meter] += credit.remaining
    letters: list[Letter] = []
    for each in (each for each in news if not each.overtaken):
        account = accounts[each.account_id]
        message = _message(each, account, credits[account.pk, each.figures["meter"]])
        letters += [Letter(to, message) for to in (*systems, *_contact(account, by_email))]
    outbox.queue(letters, now)


def _contact(account: Account, by_email: bool) -> Iterator[Recipient]:
    if by_email and account.contact_email:
        yield Recipient(recipients.EMAIL, account.contact_email, for_staff=False)


def _message(news: Reached, account: Account, credits: int) -> messages.Message:
    figures: dict[str, Any] = news.figures | {"credits": credits}
    words = {name: f"{n:,}" for name, n in figures.items() if isinstance(n, int)}
    words["noun"] = _("units") if figures["meter"] == COST else figures["meter"]
    if resets_at := figures.get("resets_at"):
        zone = ZoneInfo(calendar_of(account.time_zone, account.billing_day).time_zone)
        words["resets"] = f"{datetime.fromisoformat(resets_at).astimezone(zone):%Y-%m-%d %H:%M %Z}"
    context = {"account": account, "figures": figures, "name": account.name, **figures, **words}
    cap = figures.get("max_overage", 0)
    context["has_overage"] = cap is None or (cap and figures["used"] < figures["amount"] + cap)
    title, body = messages.render([f"customers/{news.event}"], context)
    who = {"id": account.pk, "slug": account.slug, "external_id": account.external_id}
    return messages.Message(title, body, "", news.event, {"account": who, **figures})
