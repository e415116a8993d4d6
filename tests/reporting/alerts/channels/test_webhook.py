"""Signed webhooks, as the standardwebhooks library reads them."""

from datetime import UTC, datetime

import pytest

from ratelimits.models import Account, Alert, AlertChannel, AlertRule, Change, Delivery, Quota
from ratelimits.models.history import now
from ratelimits.reporting.alerts import states
from ratelimits.reporting.alerts.sending import outbox, recipients
from ratelimits.reporting.alerts.sending.delivery import deliver
from ratelimits.reporting.alerts.sending.messages import Message
from tests.reporting.alerts.history import run, spend


def test_each_step_is_a_signed_event(acme, webhook):
    AlertRule.objects.update(kind="quota")
    Account.objects.update(name="Café 😀")
    spend(acme, 80)
    run()
    states.acknowledge(Alert.objects.all(), "sam", now())
    Quota.objects.update(used=100)
    run()
    Quota.objects.all().delete()
    run()
    steps = ("opened", "acknowledged", "escalated", "resolved")
    assert webhook.types == [f"alert.{step}" for step in steps]
    opened, acknowledged, escalated, resolved = (message["data"] for message in webhook.messages)
    assert webhook.messages[0]["timestamp"] == "2031-01-15T12:00:00+00:00"
    assert opened["title"] == "Café 😀 has used 80% of the quota of 100/day"
    assert (opened["figures"]["used"], escalated["figures"]["used"]) == (80, 100)
    assert (acknowledged["handled_by"], resolved["state"]) == ("sam", "resolved")
    assert opened["id"] == resolved["id"] == Alert.objects.get().pk
    assert len({headers["webhook-id"] for headers in webhook.headers}) == 4


def test_a_retry_keeps_its_id_and_goes_on_for_days(chronic, webhook, clock):
    webhook.answers = [(503, "")] * 2
    run()
    Delivery.objects.update(attempts=2 * 86400 // 300)
    for _ in range(2):
        clock.advance(300)
        deliver()
    assert webhook.types == ["alert.opened"]
    assert len({headers["webhook-id"] for headers in webhook.headers}) == 1


def test_another_secret_does_not_verify(chronic, webhook):
    webhook.secret = "whsec_" + "A" * 32
    run()
    assert Delivery.objects.get(state="failed").error == "The receiver answered 401."


@pytest.mark.parametrize(("status", "enabled"), [(410, False), (404, True), (308, True)])
def test_only_410_disables_the_channel(chronic, webhook, status, enabled):
    webhook.answers = [(status, "", {"Location": webhook.url})]
    run()
    assert (AlertChannel.objects.get().enabled, len(webhook.calls)) == (enabled, 1)
    assert ("now disabled" in Delivery.objects.get(state="failed").error) != enabled
    assert Change.objects.filter(kind="alertchannel", action="changed").exists() != enabled


def test_a_message_about_no_alert_carries_its_event_and_its_text(webhook, mailoutbox):
    data = {"units": 5, "at": datetime(2031, 1, 1, tzinfo=UTC)}
    message = Message("Low credits", "5 are left.", event="credits.low", data=data)
    to = [
        *recipients.of_channel(webhook.channel),
        recipients.Recipient("email", "it@acme.example", for_staff=False),
    ]
    outbox.queue((outbox.Letter(each, message) for each in to), now())
    assert deliver() == 2
    [event] = webhook.messages
    assert (event["type"], event["data"]["units"]) == ("credits.low", 5)
    assert event["data"]["at"] == "2031-01-01T00:00:00Z"
    assert mailoutbox[0].body == "Low credits\n\n5 are left.\n"
