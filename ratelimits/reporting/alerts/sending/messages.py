"""What a message says: text from a template that a site can override, and an event."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from django.template import Context, Engine
from django.urls import NoReverseMatch, reverse
from django.utils.translation import gettext as _

import ratelimits
from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.models import Alert
from ratelimits.reporting.alerts import events
from ratelimits.reporting.alerts.events import Event
from ratelimits.reporting.alerts.wording import line, when
from ratelimits.reporting.notices import notices

_IN_FULL, _LISTED = 5, 50  # how many of a digest's alerts
SHARED = "shared"  # in the data of a message about an incident that many alerts share


class Message(NamedTuple):
    """The fields of a Delivery that say what it says. Each channel uses those that suit it."""

    title: str
    body: str
    link: str = ""
    event: str = ""
    data: Mapping[str, Any] = {}


def of(alert: Alert, event: Event) -> Message:
    title, body = render([alert.kind, "alert"], _about(alert, event))
    return Message(title, body, _link("alert_change", alert.pk), event, events.data_of(alert))


def digest(alerts: Sequence[Alert], event: Event) -> Message:
    """Several alerts of one kind."""
    listed = [_about(alert, events.OF_NEWS[alert.news]) for alert in alerts[:_LISTED]]
    more = len(alerts) - len(listed)
    context = {
        "kind": alerts[0].get_kind_display(),
        "count": f"{len(alerts):,}",
        "in_full": listed[:_IN_FULL],
        "named": listed[_IN_FULL:],
        "more": f"{more:,}" if more else "",
    }
    data = {"count": len(alerts), "alerts": [events.data_of(a) for a in alerts[:_LISTED]]}
    link = _link("alert_changelist", query=f"?kind__exact={alerts[0].kind}")
    return Message(*render(["digest"], context), link, event, data)


def flood(alerts: Sequence[Alert], event: Event, key: str | None) -> Message:
    """About the incident that these share with others. `key` is None if there has been none yet."""
    text = render(["flood"], {"titles": [alert.title for alert in alerts[:_LISTED]]})
    data = {SHARED: True, "kind": "flood", "key": key or f"{events.key_of(alerts[0])}-flood"}
    return Message(*text, _link("alert_changelist"), event, data)


def for_contact(alert: Alert) -> Message:
    """With nothing of staff's own: no rule and no link to the admin."""
    title = alert.title.removesuffix(f" ({line(alert.rule)})")
    context = {"alert": alert, "title": title, "facts": facts(alert)}
    return Message(*render(["contact"], context), "", events.OF_NEWS[alert.news], alert.figures)


def test(by: str) -> Message:
    text = render(["test"], {"user": line(by)})
    return Message(*text, _link("alert_changelist"), Event.TEST, {"user": line(by)})


def facts(alert: Alert) -> list[tuple[str, str]]:
    since = [(_("Since"), when(alert.since))] if alert.since else []
    return [*map(tuple, alert.details), *since]


def _about(alert: Alert, event: Event) -> dict[str, Any]:
    again = event == Event.REMINDER
    title = _("Reminder: %(title)s") % {"title": alert.title} if again else alert.title
    return {"alert": alert, "event": str(event), "title": title, "facts": facts(alert)}


def render(names: Sequence[str], context: dict[str, Any]) -> tuple[str, str]:
    """A title and a body: the first line and the rest of the first template that there is."""
    paths = [f"ratelimits/alerts/{name}.txt" for name in names]
    try:
        text = _text(Engine.get_default(), paths, context)
    except Exception as error:  # a site's template can fail in any way, and the alert must still go
        words = "The site's alert template failed, so the built-in one is used. %s: %s"
        notices().log(logging.ERROR, words, type(error).__name__, str(error))
        text = ""
    title, _newline, body = (text or _text(_built_in(), paths, context)).partition("\n")
    return line(title, 400), body.strip()


def _text(engine: Any, paths: list[str], context: dict[str, Any]) -> str:
    return str(engine.select_template(paths).render(Context(context, autoescape=False))).strip()


@runtime.part
def _built_in() -> Engine:
    folder = str(Path(ratelimits.__file__).parent / "templates")
    return Engine([folder], libraries={"i18n": "django.templatetags.i18n"})


def _link(page: str, *args: object, query: str = "") -> str:
    try:
        path = reverse(f"admin:ratelimits_{page}", args=args)
    except NoReverseMatch:  # the site does not serve the admin
        return ""
    return f"{(conf().SITE_URL or '').rstrip('/')}{path}{query}"
