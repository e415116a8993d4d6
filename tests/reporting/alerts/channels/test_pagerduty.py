"""PagerDuty's incident follows our alert."""

from datetime import timedelta

import pytest

from ratelimits.models import Alert, Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts import outage, states
from ratelimits.reporting.alerts.sending.delivery import deliver, retry
from tests.reporting.alerts.history import refuse, run


def shown(pagerduty):
    run()
    return list(pagerduty.incidents.values())


def test_it_is_triggered_acknowledged_resolved_and_triggered_again(acme, chronic, pagerduty, clock):
    assert shown(pagerduty) == ["trigger"]
    [event] = pagerduty.messages
    assert event["payload"]["summary"] == "Acme keeps being throttled"
    assert event["payload"]["source"] == "api.example.com"
    assert event["links"][0]["href"].endswith(f"/alert/{Alert.objects.get().pk}/change/")
    states.acknowledge(Alert.objects.all(), "sam", now())
    assert shown(pagerduty) == ["acknowledge"]
    clock.advance(20 * 60)
    assert shown(pagerduty) == ["resolve"]
    clock.advance(10 * 60)  # within the cooldown, which keeps only people from being told again
    refuse(acme.subject)
    assert shown(pagerduty) == ["trigger"]
    states.snooze(Alert.objects.all(), "sam", now(), now() + timedelta(hours=1))
    assert shown(pagerduty) == ["acknowledge"]
    states.resolve(Alert.objects.all(), "sam", now())
    assert shown(pagerduty) == ["resolve"]


def test_each_alert_of_a_digest_is_an_incident(acme, pagerduty, mailoutbox):
    refuse(acme.subject, "i192.0.2.1")
    run()
    states.resolve(Alert.objects.filter(subject=acme.subject), "sam", now())
    assert (shown(pagerduty), len(mailoutbox)) == (["resolve", "trigger"], 1)


def test_it_resolves_though_the_rule_is_gone(chronic, pagerduty, rule):
    run()
    rule.delete()
    assert shown(pagerduty) == ["resolve"]


@pytest.mark.parametrize("status", [429, 500])
def test_a_resolve_waits_for_its_trigger(chronic, pagerduty, clock, status):
    pagerduty.answers = [(status, "", {"Retry-After": "3600"})]
    run()
    clock.advance(1800)
    assert shown(pagerduty) == []
    clock.advance(1800)
    assert (shown(pagerduty), pagerduty.actions) == (["resolve"], ["trigger", "resolve"])


def test_a_trigger_that_is_retried_after_the_resolve_is_not_sent(chronic, pagerduty, clock):
    pagerduty.answers = [(400, "")]
    run()
    clock.advance(1800)
    run()
    assert retry(Delivery.objects.all()) == 1
    assert (shown(pagerduty), pagerduty.actions) == ([], ["resolve"])


def test_a_wrong_key_fails_with_pagerdutys_reason(chronic, pagerduty):
    pagerduty.secret = "another"
    run()
    failed = Delivery.objects.get(state="failed")
    assert failed.error == "PagerDuty answered 400 Invalid routing key."


def test_a_default_channel_is_paged_for_an_outage_until_it_ends(acme, pagerduty, clock):
    pagerduty.channel.is_default = True
    pagerduty.channel.save()
    outage.report("TimeoutError", 2)
    assert shown(pagerduty) == ["trigger"]
    assert pagerduty.messages[0]["payload"]["severity"] == "critical"
    clock.advance(30)
    assert (shown(pagerduty), pagerduty.actions) == (["resolve"], ["trigger", "resolve"])
    assert deliver() == 0


def test_a_flood_shares_one_incident_that_ends_with_its_last_alert(acme, pagerduty):
    refuse(*(f"i192.0.2.{n}" for n in range(13)))
    assert shown(pagerduty) == ["trigger"] * 11
    assert pagerduty.messages[-1]["payload"]["summary"] == "Many alerts at once"
    refuse("i198.51.100.1")
    assert shown(pagerduty) == ["trigger"] * 11
    last = Alert.objects.filter(subject="i198.51.100.1")

    states.resolve(Alert.objects.exclude(pk__in=last), "sam", now())
    assert shown(pagerduty) == ["resolve"] * 10 + ["trigger"]
    states.acknowledge(last, "sam", now())
    assert shown(pagerduty)[-1] == "acknowledge"
    states.resolve(last, "sam", now())
    assert shown(pagerduty) == ["resolve"] * 11


def test_an_outage_in_a_flood_and_an_alert_after_it_are_paged(acme, pagerduty, clock):
    pagerduty.channel.is_default = True
    pagerduty.channel.save()
    refuse(*(f"i192.0.2.{n}" for n in range(11)))
    run()
    outage.report("TimeoutError", 2)
    assert shown(pagerduty) == ["trigger"] * 12
    clock.advance(3601)
    refuse(acme.subject)
    assert shown(pagerduty) == ["resolve"] * 12 + ["trigger"]
