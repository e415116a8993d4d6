"""A client that keeps being refused is one incident, and staff hear of it once."""

import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from ratelimits.models import Account, Alert, AlertRule, Delivery
from ratelimits.models.history import now
from ratelimits.reporting import periodic
from ratelimits.reporting.alerts import states
from tests.reporting.alerts.history import refuse, run
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = pytest.mark.usefixtures("rule")


def listed():
    return list(Alert.objects.order_by("pk").values_list("state", flat=True))


def test_500_refusals_and_three_runs_make_one_alert_email_and_slack_message(
    host, acme, clock, slack, mailoutbox
):
    acme.plan.limits.update(rate="1/hour")
    client = keyed_client(acme, expires_at=None)
    assert statuses(client, 1) == [200]
    for _ in range(5):
        assert set(statuses(client, 100)) == {429}
        clock.advance(60)
    for _ in range(3):
        periodic.run()

    alert, [email], [text] = Alert.objects.get(), mailoutbox, slack.texts
    assert (alert.subject, alert.kind, alert.state) == (acme.subject, "chronic", "open")
    assert email.to == ["ops@example.com"]
    assert email.subject == "[Django] Acme keeps being throttled"
    for message in (email.body, text):
        assert "Client: Acme\nPlan: Basic\nLimit: 1/hour (500)\nEndpoints: lookup (500)" in message
        assert "Refusals: 500, in 5 of the last 15 minutes\nSince: 2031-01-15 12:00 UTC" in message
        assert f"https://api.example.com/admin/ratelimits/alert/{alert.pk}/change/" in message
        assert client.secret not in message


@pytest.mark.parametrize(
    ("history", "chronic"),
    [
        ({}, True),
        ({"ago": [0, 3, 6, 9, 14]}, True),
        ({"ago": [0, 3, 6, 9, 15]}, False),
        ({"each": 19}, False),
        ({"each": 5000, "ago": [0, 0, 1, 2, 3]}, False),
        ({"code": "shadow"}, False),
        ({"code": "overloaded"}, False),
        ({"code": "blocked"}, False),
    ],
)
def test_what_is_chronic(acme, history, chronic):
    refuse(acme.subject, **history)
    run()
    assert Alert.objects.exists() == chronic


def test_clients_are_not_added_together(acme):
    refuse("i192.0.2.1", "i192.0.2.2", each=19)
    refuse("")
    refuse("i192.0.2.3")
    run()
    assert Alert.objects.get().title == "192.0.2.3 keeps being throttled"


def test_rules_choose_plans_and_recipients(acme, rule, slack, mailoutbox):
    pro = make_plan(slug="pro")
    rule.plans.add(acme.plan)
    sales = AlertRule.objects.create(name="Sales", emails="sales@example.com", send_slack=False)
    sales.plans.add(pro)
    AlertRule.objects.create(name="Off", enabled=False)
    refuse(acme.subject)
    refuse(make_account(pro, "globex").subject, plan="pro")
    run()
    assert {(m.to[0], m.subject.split()[1]) for m in mailoutbox} == {
        ("ops@example.com", "Acme"),
        ("sales@example.com", "Globex"),
    }
    assert [m["text"] for m in slack.messages] == ["Acme keeps being throttled (Chronic)"]


def test_a_thousand_clients_make_one_digest_in_few_queries(acme, slack, mailoutbox):
    Account.objects.bulk_create(
        Account(slug=f"c{n}", name=f"Client {n}", plan=acme.plan) for n in range(999)
    )
    refuse(*(account.subject for account in Account.objects.all()))
    refuse(Account.objects.get(slug="c998").subject, each=1)
    for _ in range(2):
        with CaptureQueriesContext(connection) as queries:
            run()
        assert len(queries) < 70  # SQLite takes bulk writes in parts

    [email], [text] = mailoutbox, slack.texts
    assert Alert.objects.unresolved().count() == 1000
    assert [d.alerts.count() for d in Delivery.objects.all()] == [1000, 1000]
    for message in (email.body, text):
        assert message.startswith("Chronic throttling: 1,000 alerts")
        assert re.search(r"(.*) keeps", message)[1] == "Client 998"  # the worst comes first
        assert "and 950 more" in message
        assert "/admin/ratelimits/alert/?kind__exact=chronic" in message


def test_a_stream_of_clients_gathers_into_digests(acme, clock, mailoutbox):
    for n in range(21):
        refuse(f"i192.0.2.{n}")
        run()
        assert len(mailoutbox) == (4 if n == 20 else min(n + 1, 3))
        clock.advance(30)
    assert mailoutbox[3].subject.endswith("18 alerts")


def test_figures_follow_the_incident_and_its_start_stays(acme, clock):
    refuse(acme.subject)
    run()
    since = Alert.objects.get().since
    clock.advance(14 * 60)
    refuse(acme.subject, each=100)
    run()
    alert = Alert.objects.get()
    assert dict(alert.details)["Refusals"] == "520, in 6 of the last 15 minutes"
    assert (alert.since, alert.seen_at) == (since, now())


def test_it_resolves_itself_and_is_quiet_within_the_cooldown(acme, clock, mailoutbox):
    def stop_then_start(minutes):
        clock.advance(15 * 60)
        run()
        assert not Alert.objects.unresolved()
        clock.advance(minutes * 60)
        refuse(acme.subject)
        run()

    refuse(acme.subject)
    run()
    stop_then_start(59)
    assert (listed(), len(mailoutbox)) == (["open"], 1)
    stop_then_start(60)
    assert (listed(), len(mailoutbox)) == (["resolved", "open"], 2)


@pytest.fixture
def going_on(acme, clock):
    """`going_on(minutes)` lets that much time pass with Acme still being refused."""

    def wait(minutes):
        clock.advance(minutes * 60)
        refuse(acme.subject)
        run()

    wait(0)
    return wait


def test_reminders_stop_once_acknowledged(going_on, rule, mailoutbox):
    going_on(600)
    assert len(mailoutbox) == 1
    rule.remind_minutes = 30
    rule.save()
    for minutes, sent in ((0, 2), (29, 2), (1, 3)):
        going_on(minutes)
        assert len(mailoutbox) == sent
    assert "Reminder: Acme" in mailoutbox[-1].subject
    states.acknowledge(Alert.objects.all(), "sam", now())
    going_on(600)
    assert (listed(), len(mailoutbox)) == (["acknowledged"], 3)


def test_a_snooze_outlasts_the_cooldown_and_ends_with_a_message(going_on, clock, mailoutbox):
    states.snooze(Alert.objects.all(), "sam", now(), now() + timedelta(hours=5))
    clock.advance(3600)
    run()
    assert listed() == ["resolved"]
    going_on(180)
    assert (listed(), len(mailoutbox)) == (["snoozed"], 1)
    going_on(60)
    going_on(1)
    assert (listed(), len(mailoutbox)) == (["open"], 2)


def test_resolved_by_staff_it_returns_only_after_the_cooldown(going_on, mailoutbox):
    states.resolve(Alert.objects.all(), "sam", now())
    going_on(59)
    assert (listed(), len(mailoutbox)) == (["resolved"], 1)
    going_on(1)
    assert (listed(), len(mailoutbox)) == (["resolved", "open"], 2)


def test_deleting_the_rule_resolves_its_alerts(going_on, rule):
    rule.delete()
    going_on(1)
    assert listed() == ["resolved"]


def test_old_alerts_and_deliveries_are_pruned(going_on, clock):
    clock.advance(3600)
    run()
    clock.advance(89 * 86400)
    run()
    assert Alert.objects.count() == Delivery.objects.count() == 1
    clock.advance(2 * 86400)
    run()
    assert Alert.objects.count() == Delivery.objects.count() == 0


@pytest.mark.parametrize("use_tz", [True, False])
def test_times_are_in_the_sites_zone(settings, use_tz, acme, mailoutbox):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    refuse(acme.subject)
    run()
    assert "Since: 2031-01-15 20:56 JST" in mailoutbox[0].body
