"""One client's refusals, and the policy changes that could have caused them."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import Q, Sum

from ratelimits.models import Change, Plan, Refusal
from ratelimits.models.history import moment
from ratelimits.reporting.clients import Client
from ratelimits.reporting.windows import Window

MAX_ROWS = 3000
MAX_CHANGES = 50
_SITE_WIDE = ("limit", "endpoint", "controls", "rule")


@dataclass
class Episode:
    """Refusals of one kind in slices that follow one another."""

    start: int
    end: int
    count: int
    code: str
    limit: str
    key_id: int
    endpoint: str
    plan: str


def episodes(window: Window, subject: str) -> tuple[list[Episode], bool]:
    """The latest first, and whether that is all of them."""
    fields = ("code", "limit", "key_id", "endpoint", "plan")
    grouped = window.rows(Refusal, subject=subject).values_list("start", *fields)
    rows = list(grouped.annotate(total=Sum("count")).order_by("-start", "-total")[: MAX_ROWS + 1])
    found, earliest = [], dict[tuple[object, ...], Episode]()
    for when, *kind, count in rows[:MAX_ROWS]:
        start, episode = int(when.timestamp()), earliest.get(tuple(kind))
        if episode and episode.start == start + window.span:
            episode.start, episode.count = start, episode.count + count
        else:
            episode = earliest[tuple(kind)] = Episode(start, start + window.span, count, *kind)
            found.append(episode)
    return found, len(rows) <= MAX_ROWS


def changes(client: Client, plans: Iterable[str], start: float, end: float) -> list[Change]:
    """Those to the client, to the plans with these slugs, and to the whole site. Latest first."""
    kind, object_id = client.change_key
    about = Q(kind=kind, object_id=object_id)
    if client.account:
        about |= Q(account_id=client.account.pk)
    if client.subject[0] == "u":
        about |= Q(kind="membership", object_id=object_id)
    if client.subject[0] == "i":
        about |= Q(kind="ban", summary__endswith=f" {client.subject[1:]}")
    about |= Q(account_id=None, plan_id__in=Plan.objects.filter(slug__in=plans).values("pk"))
    about |= Q(account_id=None, plan_id=None, kind__in=_SITE_WIDE)
    return list(Change.objects.filter(about, at__range=(moment(start), moment(end)))[:MAX_CHANGES])
