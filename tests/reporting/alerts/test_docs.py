"""The examples in docs/alerts.md."""

import sys
from types import ModuleType

from django.core.management import call_command

from ratelimits.limiter import Rate
from ratelimits.models import Alert, Plan
from tests.reporting.alerts.history import refuse, run, spend
from tests.reporting.alerts.receivers import StandIn
from tests.support.docs import example
from tests.support.policy import make_account


def test_the_examples(db, clock, settings, slack, mailoutbox, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", slack.url)
    exec(example("alerts", "Set-up"), names := {"RATELIMITS": {}})
    settings.RATELIMITS = {**names["RATELIMITS"], "CACHE": None}
    call_command("loaddata", "ratelimits_starter", verbosity=0)
    exec(example("alerts", "Rules"), {})
    acme = make_account(Plan.objects.get(slug="pro"), contact_email="it@acme.example")

    refuse(acme.subject, plan="pro", limit=str(Rate.parse("10,000/hour")), endpoint="report-create")
    run()
    shown = example("alerts", "Messages", "text")
    assert mailoutbox[0].body == shown.replace("/1/", f"/{Alert.objects.get().pk}/")

    spend(acme, 90_000)
    run()
    assert [m.to[0] for m in mailoutbox] == [
        "ops@example.com",
        "sales@example.com",
        "it@acme.example",
    ]
    assert len(slack.messages) == 1


class Room(StandIn):
    kind = "chat"

    def judge(self, message, headers, body):
        return 200, ""


def test_the_channel_of_ones_own(chronic, connect, configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "myapp.alerts", module := ModuleType("myapp.alerts"))
    exec(example("alerts", "Channels"), vars(module))
    configure(ALERT_CHANNELS={"chat": "myapp.alerts.Chat"})
    room = connect(Room())
    run()
    assert room.messages == [{"text": "Acme keeps being throttled"}]
