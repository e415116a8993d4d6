"""The steps of an alert, and what staff, channels and a site's receivers hear of each."""

from datetime import timedelta

import pytest

from ratelimits.models import Alert, AlertRule, Delivery, Traffic
from ratelimits.models.history import now
from ratelimits.reporting.alerts import states
from ratelimits.signals import alert_opened, alert_resolved
from tests.reporting.alerts.history import minute, refuse, run

pytestmark = pytest.mark.usefixtures("rule", "acme")
STEPS = {
    "acknowledge": lambda alerts: states.acknowledge(alerts, "sam", now()),
    "snooze": lambda alerts: states.snooze(alerts, "sam", now(), now() + timedelta(hours=1)),
    "resolve": lambda alerts: states.resolve(alerts, "sam", now()),
}


def take(step, **which):
    return STEPS[step](Alert.objects.filter(**which))


@pytest.mark.parametrize(
    ("step", "after", "open_to"),
    [
        ("acknowledge", "acknowledged", {"open", "snoozed"}),
        ("snooze", "snoozed", {"open", "acknowledged", "snoozed"}),
        ("resolve", "resolved", {"open", "acknowledged", "snoozed"}),
    ],
)
def test_which_states_a_step_is_open_to(step, after, open_to):
    for state in Alert.State.values:
        Alert.objects.create(title=state, state=state)
    assert {alert.title for alert in take(step)} == open_to
    for alert in Alert.objects.all():
        assert alert.state == (after if alert.title in open_to else alert.title)


@pytest.mark.parametrize("kind", ["chronic", "surge"])
def test_only_refusals_after_a_resolve_open_another(acme, clock, mailoutbox, kind):
    def refused(ago):
        refuse(acme.subject, ago=ago)
        Traffic.objects.bulk_create(Traffic(refused=20, **minute(n)) for n in ago)
        run()

    AlertRule.objects.update(kind=kind, cooldown_minutes=0)
    refused(range(5))
    take("resolve")
    clock.advance(3)
    run()
    for _ in range(4):
        clock.advance(60)
        refused([0])
    assert Alert.objects.count() == len(mailoutbox) == 1
    clock.advance(60)
    refused([0])
    assert Alert.objects.count() == len(mailoutbox) == 2
    assert "Refusals: 100, in 5 of" in mailoutbox[1].body


@pytest.mark.parametrize("step", ["acknowledge", "resolve"])
def test_one_that_comes_back_is_nobodys_and_is_reminded_of(acme, chronic, clock, mailoutbox, step):
    AlertRule.objects.update(remind_minutes=30)
    run()
    take(step)
    clock.advance(20 * 60)
    run()
    assert not Alert.objects.get().live
    clock.advance(10 * 60)
    refuse(acme.subject)
    run()
    alert = Alert.objects.get()
    assert (alert.state, alert.handled_by, alert.resolved_at) == ("open", "", None)
    assert mailoutbox[-1].subject == "[Django] Reminder: Acme keeps being throttled"


def test_a_first_message_does_not_wait_behind_one_clients_repeats(acme, clock, mailoutbox):
    AlertRule.objects.update(cooldown_minutes=0, active_minutes=1, refusals=20)
    for _ in range(5):
        take("resolve")
        clock.advance(60)
        refuse(acme.subject, ago=[0])
        run()
    assert (Alert.objects.count(), len(mailoutbox)) == (5, 3)
    refuse("i192.0.2.1", ago=[0])
    run()
    assert [m.subject for m in mailoutbox[3:]] == ["[Django] 192.0.2.1 keeps being throttled"]


@pytest.mark.parametrize("step", ["snooze", "resolve"])
def test_one_that_waits_for_a_digest_is_left_out_of_it(clock, mailoutbox, pagerduty, step):
    for n in range(5):
        refuse(f"i192.0.2.{n}")
        run()
        clock.advance(1)
    take(step, subject="i192.0.2.3")
    clock.advance(600)
    run()
    assert [m.subject for m in mailoutbox[3:]] == ["[Django] 192.0.2.4 keeps being throttled"]
    assert pagerduty.actions == ["trigger"] * 4


def test_one_that_was_snoozed_untold_is_news_when_it_wakes(acme, clock, mailoutbox):
    for subject in ("i192.0.2.1", "i192.0.2.2", "i192.0.2.3", acme.subject):
        refuse(subject)
        run()
        clock.advance(1)
    take("snooze", subject=acme.subject)
    clock.advance(3600)
    refuse(acme.subject)
    run()
    assert [m.subject for m in mailoutbox[3:]] == ["[Django] Acme keeps being throttled"]


def test_a_message_that_waits_for_a_retry_is_dropped_with_its_last_alert(acme, slack, clock):
    slack.answers = [(500, "")]
    refuse(acme.subject, "i192.0.2.1")
    run()
    take("snooze", subject=acme.subject)
    assert Delivery.objects.get(channel="slack").state == "waiting"
    take("resolve", subject="i192.0.2.1")
    clock.advance(15)
    run()
    assert (Delivery.objects.get(channel="slack").state, slack.messages) == ("cancelled", [])


def test_two_rules_alerts_each_name_their_rule(chronic, mailoutbox):
    AlertRule.objects.create(name="Early warning", refusals=10)
    run()
    titles = {"Acme keeps being throttled (Chronic)", "Acme keeps being throttled (Early warning)"}
    assert {alert.title for alert in Alert.objects.all()} == titles
    assert titles <= set(mailoutbox[0].body.splitlines())


@pytest.fixture
def heard(transactional_db):
    """What a site's receiver hears. It then raises, which must stop nothing."""
    calls = []

    def receive(signal, sender, alert, **kwargs):
        calls.append(("opened" if signal is alert_opened else "resolved", alert.state))
        raise RuntimeError

    for signal in (alert_opened, alert_resolved):
        signal.connect(receive, Alert)
    yield calls
    for signal in (alert_opened, alert_resolved):
        signal.disconnect(receive, Alert)


def test_the_signals_are_sent_once_for_each_opening_and_end(heard, acme, clock, mailoutbox):
    def later(minutes, refused):
        clock.advance(minutes * 60)
        refuse(*[acme.subject] * refused)
        run()
        run()

    later(0, refused=True)
    take("acknowledge")
    assert heard == [("opened", "open")]
    later(20, refused=False)
    later(10, refused=True)
    take("resolve")
    take("resolve")
    later(20, refused=False)
    assert heard == [("opened", "open"), ("resolved", "resolved")] * 2
    assert len(mailoutbox) == 1
