"""Quotas, surges and expiring keys."""

from datetime import timedelta

import pytest

from ratelimits.models import Alert, AlertRule, APIKey, Delivery, Override, Plan, Quota, Traffic
from ratelimits.models.history import now
from ratelimits.reporting import health, periodic
from ratelimits.reporting.alerts import states
from tests.admin.insight.pages import support
from tests.admin.pages import told
from tests.reporting.alerts.history import minute, refuse, run, spend
from tests.support.policy import keyed_client, make_account, make_plan, statuses

DAY = timedelta(days=1)


def test_a_quota_is_told_at_80_and_100_percent_in_each_period(db, clock, mailoutbox):
    AlertRule.objects.create(name="Quota", kind="quota")
    client = keyed_client(make_account(make_plan("10/day")), expires_at=None)

    def call(times):
        statuses(client, times)
        periodic.run()
        return [message.subject.removeprefix("[Django] Acme has used ") for message in mailoutbox]

    assert call(7) == []
    assert call(1) == call(1) == ["80% of the quota of 10/day"]
    states.acknowledge(Alert.objects.all(), "sam", now())
    assert call(1)[1:] == call(3)[1:] == ["100% of the quota of 10/day"]
    assert "Used: 10 of 10\nStarts again: 2031-01-16 00:00 UTC" in mailoutbox[1].body
    assert Alert.objects.get().state == "open"
    clock.advance(12 * 3600)
    assert len(call(0)) == 2
    assert Alert.objects.get().state == "resolved"
    assert call(8)[2:] == ["80% of the quota of 10/day"]


def test_each_contact_hears_only_of_their_own_quota(acme, mailoutbox):
    AlertRule.objects.create(name="Quota", kind="quota", quota_percent=50, tell_contact=True)
    spend(acme, 50)
    for slug in ("globex", "initech"):
        spend(make_account(acme.plan, slug, contact_email=f"it@{slug}.example"), 100)
    run()
    run()
    sent = {message.to[0]: message for message in mailoutbox}
    assert len(mailoutbox) == 3
    assert sent["ops@example.com"].subject == "[Django] Quota running out: 3 alerts"
    assert sent["it@globex.example"].subject == "Globex has used 100% of the quota of 100/day"
    assert not any(word in sent["it@globex.example"].body for word in ("Initech", "Acme", "admin"))


@pytest.mark.parametrize(
    ("overage", "credits", "told"),
    [
        (0, 0, "Calls are refused until it starts again."),
        (None, 0, "Calls are served as overage."),
        (2000, 0, "Up to 2,000 more are served as overage, and then calls are refused."),
        (None, 5, "Credits pay while they last. Calls are served as overage."),
    ],
)
def test_a_contact_is_told_what_happens_past_the_quota(db, mailoutbox, overage, credits, told):
    AlertRule.objects.create(name="Quota", kind="quota", tell_contact=True, send_email=False)
    plan = make_plan({"rate": "100/day", "overage": overage})
    spend(acme := make_account(plan, contact_email="it@acme.example"), 90)
    if credits:
        acme.credits.create(units=credits)
    run()
    assert mailoutbox[0].body.strip().endswith(f"Past the quota: {told}")


def test_contacts_are_not_told_unless_the_rule_says_so(acme, mailoutbox):
    AlertRule.objects.create(name="Quota", kind="quota").plans.add(acme.plan)
    spend(make_account(acme.plan, "globex", contact_email="it@globex.example"), 100)
    spend(make_account(make_plan(slug="other"), "initech"), 100)
    run()
    assert [message.to for message in mailoutbox] == [["ops@example.com"]]
    assert Alert.objects.count() == 1


def test_a_snoozed_quota_stays_quiet_when_used_up(acme, mailoutbox):
    AlertRule.objects.create(name="Quota", kind="quota")
    spend(acme, 90)
    run()
    states.snooze(Alert.objects.all(), "sam", now(), now() + DAY)
    Quota.objects.update(used=100)
    run()
    assert len(mailoutbox) == 1
    assert "100%" in Alert.objects.get(state="snoozed").title


@pytest.mark.parametrize(
    ("allowed", "refused", "minutes", "surge"),
    [(300, 100, 5, True), (301, 100, 5, False), (0, 9000, 4, False), (0, 19, 5, False)],
)
def test_a_surge(acme, mailoutbox, allowed, refused, minutes, surge):
    AlertRule.objects.create(name="Surge", kind="surge")
    Traffic.objects.create(allowed=100_000, refused=1, **minute(10))
    for ago in range(minutes):
        Traffic.objects.create(allowed=allowed, refused=refused, **minute(ago))
    refuse(acme.subject)
    refuse("i192.0.2.1", code="shadow")
    run()
    assert len(mailoutbox) == surge
    if surge:
        assert mailoutbox[0].subject.endswith("Surge of refusals: 25% of all requests")
        assert "Clients: Acme (100)\n" in mailoutbox[0].body


def key_of(account, expires, used=0, **fields):
    """Times are in days from now."""
    times = {"expires_at": expires, "last_used_at": used, **fields}
    times = {name: None if days is None else now() + days * DAY for name, days in times.items()}
    return APIKey.objects.issue(account=account, name="ci", **times)[0]


def test_a_key_in_use_is_told_of_before_it_expires_with_no_rule(acme, clock, slack, mailoutbox):
    client = keyed_client(acme, expires_at=now() + 15 * DAY)
    assert statuses(client, 1) == [200]
    periodic.run()
    assert not mailoutbox
    for _ in range(3):
        clock.advance(86400)
        periodic.run()
    [email], [text] = mailoutbox, slack.texts
    assert email.subject.endswith('The key "test" of Acme expires on 2031-01-30 12:00 UTC')
    assert client.key.hint in text
    assert client.secret not in email.body + text
    client.key.revoke()
    periodic.run()
    assert Alert.objects.get().state == "resolved"


@pytest.mark.parametrize(
    ("key", "told"),
    [
        ({"expires": 14, "used": -29}, True),
        ({"expires": 14.1}, False),
        ({"expires": None}, False),
        ({"expires": -1, "used": -2}, False),
        ({"expires": 3, "used": None}, False),
        ({"expires": 3, "used": -31}, False),
        ({"expires": 3, "revoked_at": 0}, False),
        ({"expires": 3, "rotated_at": -4}, False),
        ({"expires": 1, "rotated_at": -6}, True),
        ({"expires": 1, "rotated_at": -6, "used": -5}, False),
    ],
)
def test_which_keys(acme, key, told):
    key_of(acme, **key)
    run()
    assert Alert.objects.exists() == told


def test_a_key_rule_takes_over_only_its_own_plans(acme, mailoutbox):
    pro = make_plan(slug="pro")
    rule = AlertRule.objects.create(
        name="Keys", kind="key", days_before=30, emails="cs@example.com"
    )
    rule.plans.add(pro)
    globex = make_account(pro, "globex")
    for account in (acme, globex):
        key_of(account, 10), key_of(account, 20)
    run()
    assert {message.to[0]: message.subject for message in mailoutbox} == {
        "cs@example.com": "[Django] Expiring key: 2 alerts",
        "ops@example.com": '[Django] The key "ci" of Acme expires on 2031-01-25 12:00 UTC',
    }


def test_a_key_alert_that_staff_resolved_stays_resolved(acme, clock, mailoutbox):
    key_of(acme, 10)
    run()
    states.resolve(Alert.objects.all(), "sam", now())
    clock.advance(5 * 86400)
    run()
    assert (Alert.objects.get().state, len(mailoutbox)) == ("resolved", 1)


@pytest.mark.parametrize(
    "limit",
    [
        "100/week",
        {"rate": "100/day", "algorithm": "sliding_log"},
        {"rate": "1000/day", "burst": 100},
    ],
)
def test_a_quota_with_no_calendar_is_one_alert(limit, db, clock, mailoutbox):
    AlertRule.objects.create(name="Quota", kind="quota")
    client = keyed_client(make_account(make_plan(limit)))
    statuses(client, 85)
    for _ in range(5):
        statuses(client, 1)
        periodic.run()
        clock.advance(30)
    assert (Alert.objects.count(), len(mailoutbox)) == (1, 1)


@pytest.mark.parametrize("end", ["another plan", "deleted"])
def test_a_quota_alert_ends_with_its_limit(end, acme):
    AlertRule.objects.create(name="Quota", kind="quota")
    spend(acme, 100)
    run()
    if end == "deleted":
        acme.plan.limits.all().delete()
    else:
        acme.plan = make_plan(slug="unlimited")
        acme.save()
    run()
    assert Alert.objects.get().state == "resolved"


def test_deleting_a_rules_last_plan_does_not_widen_it_to_all(acme):
    rule = AlertRule.objects.create(name="Quota", kind="quota")
    rule.plans.set(make_plan(slug=slug) for slug in ("a", "b", "c"))
    spend(acme, 100)
    for slugs, enabled in (("a", True), ("bc", False)):
        Plan.objects.filter(slug__in=list(slugs)).delete()
        assert AlertRule.objects.get().enabled is enabled
    run()
    assert not Alert.objects.exists()


def test_a_contacts_bounce_does_not_make_the_site_unhealthy(rule, clock):
    failed = {"channel": "email", "state": "failed", "error": "550", "due_at": now()}
    for for_staff in (False, True):
        Delivery.objects.create(for_staff=for_staff, **failed)
        assert [f.ok for f in health.report() if f.name == "Alerts"] == [not for_staff]


@pytest.mark.parametrize("remedy", ["override", "higher limit"])
def test_a_spent_quotas_alert_ends_as_soon_as_it_is_raised(transactional_db, clock, remedy):
    AlertRule.objects.create(name="Quota", kind="quota")
    acme = make_account(make_plan("10/day"))
    statuses(keyed_client(acme, expires_at=None), 10)
    periodic.run()
    assert "100%" in Alert.objects.unresolved().get().title
    if remedy == "override":
        Override.objects.create(account=acme, percent=200, ends_at=None, reason="Contract")
    else:
        limit = acme.plan.limits.get()
        limit.rate = "20/day"
        limit.save()
    assert Alert.objects.get().state == "resolved"
    periodic.run()
    assert Alert.objects.get().state == "resolved"


def test_a_quota_that_is_reset_and_spent_again_is_told_again(
    transactional_db, clock, admin_client, mailoutbox
):
    AlertRule.objects.create(name="Quota", kind="quota")
    acme = make_account(make_plan("10/day"))
    client = keyed_client(acme, expires_at=None)
    statuses(client, 10)
    periodic.run()
    clock.advance(60)
    told(admin_client.post(support(acme.subject, "reset"), follow=True))
    assert Alert.objects.get().state == "resolved"
    for calls in (8, 2):
        clock.advance(60)
        statuses(client, calls)
        periodic.run()
    assert [message.subject.count("100%") for message in mailoutbox] == [1, 1]
