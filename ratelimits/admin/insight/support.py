"""What the support page shows of one client."""

from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.admin.editing.pages import may_view
from ratelimits.admin.insight.actions import offered
from ratelimits.admin.insight.meters import meters
from ratelimits.admin.insight.times import Moment, asked_of
from ratelimits.admin.insight.why import past
from ratelimits.admin.insight.why.question import Question
from ratelimits.admin.insight.why.trial import Trial, try_out
from ratelimits.admin.insight.why.verdict import verdict
from ratelimits.engine.rates import DAY, HOUR
from ratelimits.models import Refusal, Run, Span, Usage
from ratelimits.models.history import moment
from ratelimits.reporting.usage.batches import OVERLOADED, SHADOW
from ratelimits.reporting.usage.reports import charts, series, timeline
from ratelimits.reporting.usage.reports.clients import Client
from ratelimits.reporting.usage.reports.export import key_names
from ratelimits.reporting.usage.reports.times import Times, period_of
from ratelimits.reporting.usage.reports.windows import Window
from ratelimits.subjects import Kind, Subject

ROWS = 15  # of usage by endpoint, and by key
EPISODES = 40
KINDS = {
    Kind.ACCOUNT: gettext_lazy("Account"),
    Kind.USER: gettext_lazy("User"),
    Kind.TENANT: gettext_lazy("Tenant"),
    Kind.ADDRESS: gettext_lazy("Address"),
}


def window_of(request: HttpRequest) -> tuple[Window, Moment | None]:
    """Raises ValidationError if the time that was typed cannot be read."""
    asked = asked_of(request)
    return asked.slice.opened(Usage) if asked else period_of(request.GET.get("period"))[1], asked


def right_now(request: HttpRequest, client: Client) -> dict[str, Any]:
    """The part of the page that refreshes itself: the verdict on the question, and the meters."""
    question = Question(client, request.GET)
    trial = try_out(question) if question.is_valid() and client.caller else None
    return {
        "client": client,
        "actions": offered(request, client),
        "question": question,
        "trial": trial,
        "verdict": trial and verdict(request, question, trial),
        **meters(client, Times(), trial),
    }


def context(request: HttpRequest, client: Client) -> dict[str, Any]:
    (period, window), asked, problems = period_of(request.GET.get("period")), None, []
    try:
        window, asked = window_of(request)
    except ValidationError as error:
        problems = error.messages
    times, subject = Times(asked and asked.zone), client.subject

    now = right_now(request, client)
    kept = f"&{urlencode(given)}" if (given := now["question"].given) else ""

    def link(start: int) -> str:
        return f"?{times.query(start, window.span)}{kept}#timeline"

    by_key = series.usage_by(window, subject, "key_id", ROWS)
    story = _story(request, client, window, asked, times, now["trial"])
    told = [*by_key, *story["events"], *story.get("answer", ())]
    keys = key_names(row["key_id"] for row in told if "key_id" in row)
    for row in told:
        if key_id := row.get("key_id"):
            row["key"] = keys.get(key_id) or _("Deleted key %d") % key_id
    usage = series.usage(window, subject)
    marked = asked.at if asked and asked.span <= window.span else None
    return {
        **story,
        **now,
        "kept": kept,
        "kind": KINDS[Subject(subject).kind],
        "period": None if asked else period,
        "query": times.query(asked.at, asked.span) if asked else f"period={period}",
        "zone": times.zone,
        "problems": problems,
        "stretch": times.stretch(window.start, window.end, window.span),
        "requests": charts.requests(window, usage, times, 150, link, marked),
        "by_endpoint": series.usage_by(window, subject, "endpoint", ROWS),
        "by_key": by_key,
        "by_meter": series.by_meter(window, subject),
        "metered": times.metered(window),
    }


def _story(
    request: HttpRequest,
    client: Client,
    shown: Window,
    asked: Moment | None,
    times: Times,
    trial: Trial | None,
) -> dict[str, Any]:
    """Refusals and changes in one list, the latest first, and the answer for the time asked."""
    window = (asked.slice.opened(Refusal) if asked else shown).finest(Refusal)
    episodes, whole = timeline.episodes(window, client.subject)
    story: dict[str, Any] = {"cut": not whole or len(episodes) > EPISODES}
    if asked:
        then = Window.holding(asked.at, max(asked.span, window.span))
        episodes.sort(key=lambda e: max(e.start - then.end + 1, then.start - e.end + 1, 0))
        story |= _answer(client, then, times)
        story["known"] = past.known_of(client, then, trial.target if trial else None)
        nearest = next((e for e in episodes if e.code != SHADOW), None)
        if nearest and not story["refused"]:  # a customer's clock and memory are seldom exact
            story["nearest"] = _event(nearest, window, times, None)
    events = [_event(e, window, times, asked) for e in episodes[:EPISODES]]
    if may_view(request, "change"):
        plans = {e.plan for e in episodes}
        plans |= (
            {client.effective.plan.slug} if client.effective and client.effective.plan else set()
        )
        before = DAY if asked else 0  # a cause can come well before its effect
        changes = timeline.changes(client, plans, window.start - before, window.end + HOUR)
        if asked:
            story["edits_since"] = (
                timeline.about(client, plans).filter(at__gte=moment(then.end)).count()
            )
        story["cut"] |= len(changes) >= timeline.MAX_CHANGES
        events += [
            {"start": (at := change.at.timestamp()), "when": times.full(at), "change": change}
            for change in changes
        ]
    story["events"] = sorted(events, key=lambda event: event["start"], reverse=True)
    return story


def _answer(client: Client, then: Window, times: Times) -> dict[str, Any]:
    episodes, collected = timeline.episodes(then, client.subject)[0], Run.last_finished()
    return {
        "asked": times.stretch(then.start, then.end, then.span),
        "asked_in": "UTC" if then.span == Span.DAY else times.zone,
        "forgotten": not then.is_kept(Refusal),
        "unfinished": not collected or collected.timestamp() < then.end,
        "answer": [_event(e, then, times, None) for e in episodes[:EPISODES]],
        "refused": sum(e.count for e in episodes if e.code != SHADOW),
    }


def _event(
    episode: timeline.Episode, window: Window, times: Times, asked: Moment | None
) -> dict[str, Any]:
    return vars(episode) | {
        "when": times.stretch(episode.start, episode.end, window.span),
        "cause": episode.cause,
        "query": times.query(episode.start, window.span),
        "marked": asked and episode.start < asked.slice.end and asked.slice.start < episode.end,
        "kind": {SHADOW: "shadow", OVERLOADED: "shed"}.get(episode.code, "refused"),
    }
