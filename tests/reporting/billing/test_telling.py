import pytest

from ratelimits import limiter
from ratelimits.models import Alert, AlertChannel, AlertRule, Controls, Delivery
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.reports.series import near_quota
from tests.reporting.alerts.receivers import Webhook
from tests.reporting.billing.books import go_to, grant, run_at, spend, tokens
from tests.support.policy import make_plan


@pytest.fixture
def acme(account_on):
    return account_on(tokens(overage=500), contact_email="it@acme.example", external_id="cus_1")


@pytest.fixture
def after(acme, mailoutbox):
    """`after(5)` spends five tokens, and returns the subjects of the emails that follow."""

    def step(units):
        before = len(mailoutbox)
        if units is not None:
            spend(acme, units)
        periodic.run()
        periodic.run()
        return [mail.subject for mail in mailoutbox[before:] if mail.to == [acme.contact_email]]

    return step


@pytest.fixture
def by_email(db):
    Controls(email_customers=True).save()


def test_each_milestone_is_told_once(acme, after, by_email, mailoutbox):
    grant(acme, 100)
    assert after(799) == []
    assert after(1) == ["Acme has used 80% of its quota"]
    assert after(199) == []
    assert after(1) == ["Acme has used 100% of its quota"]
    assert "1,000 of 1,000 tokens" in mailoutbox[-1].body
    assert (
        "2031-02-01 00:00 UTC" in mailoutbox[-1].body and "100 tokens left" in mailoutbox[-1].body
    )
    assert after(79) == []
    assert after(1) == ["The credits of Acme are running low"]
    assert after(20) == []
    assert after(1) == ["Acme is now in overage"]
    assert after(100) == []


def test_a_new_period_and_a_new_credit_are_news_again(acme, after, by_email):
    grant(acme, 100)
    assert after(1090) == ["Acme has used 100% of its quota", "The credits of Acme are running low"]
    grant(acme, 50)
    assert after(1) == []
    assert after(59) == ["The credits of Acme have run out"]
    go_to(2, 2)
    assert after(800) == ["Acme has used 80% of its quota"]


def test_a_short_period_is_measured_by_its_own_amount(acme, after, by_email):
    spend(acme, 1)
    run_at(1, 16)
    acme.billing_day = 11
    acme.save()
    go_to(2, 5)
    assert after(300) == ["Acme has used 80% of its quota"]


def test_a_smaller_plan_is_no_overage_until_some_is_served(acme, after, by_email):
    assert after(500) == []
    acme.change_plan(make_plan(tokens("100/month", overage=None), slug="small"))
    assert "Acme is now in overage" not in after(0)
    assert "Acme is now in overage" in after(1)


def test_an_open_estimate_is_no_news(acme, after, by_email):
    reservation = limiter.reserve(acme, 1200, meter="tokens")
    assert after(100) == []
    reservation.settle(10)
    assert after(890) == ["Acme has used 100% of its quota"]


def test_an_estimate_that_nobody_settles_is_news_at_last(acme, after, by_email):
    assert limiter.reserve(acme, 900, meter="tokens").ticket
    assert after(100) == []
    go_to(1, 16)
    assert after(0) == ["Acme has used 100% of its quota"]


def test_no_overage_is_promised_once_its_cap_is_reached(acme, after, by_email, mailoutbox):
    assert after(300) == []
    acme.change_plan(make_plan(tokens("50/day", overage=100), slug="small"))
    assert after(0) == ["Acme has used 100% of its quota"]
    assert "calls are refused" in mailoutbox[-1].body


def test_overage_that_reaches_its_cap_is_not_said_to_go_on(acme, after, by_email, mailoutbox):
    assert after(1500)[-1] == "Acme is now in overage"
    assert "calls are refused until 2031-02-01" in mailoutbox[-1].body


def test_a_downgrade_that_spends_a_quota_is_told_at_the_first_refusal(acme, after, by_email):
    AlertRule.objects.create(name="Quota", kind="quota")
    assert after(300) == []
    acme.change_plan(make_plan(tokens("100/month"), slug="small"))
    assert acme.client.get("/api/lookup/").status_code == 429
    assert after(None) == ["Acme has used 100% of its quota"]
    assert Alert.objects.get().title == "Acme has used 100% of the quota of 100/month, tokens"


def test_staff_hear_of_a_short_period_by_its_own_amount(acme, after):
    AlertRule.objects.create(name="Quota", kind="quota")
    spend(acme, 1)
    run_at(1, 16)
    acme.billing_day = 11
    acme.save()
    go_to(2, 5)
    after(300)  # of 322
    assert "93%" in Alert.objects.get().title
    assert [(row["used"], row["amount"]) for row in near_quota()] == [(300, 322)]


def test_nobody_is_told_until_staff_ask_for_it(after):
    assert after(1200) == []
    assert not Delivery.objects.exists()


def test_an_alert_rule_does_not_tell_the_contact_again(after, by_email):
    AlertRule.objects.create(name="Quota", kind="quota", tell_contact=True)
    assert after(850) == ["Acme has used 80% of its quota"]


def test_the_sites_own_systems_get_signed_events(acme, after, configure):
    configure(ALERT_PRIVATE_NETWORKS=["127.0.0.1/32"])
    with Webhook() as ours, Webhook() as staffs:
        AlertChannel.objects.create(**ours.fields | {"name": "Ours", "customer_events": True})
        AlertChannel.objects.create(**staffs.fields)
        grant(acme, 100)
        assert after(800) + after(290) + after(30) == []
    assert ours.types == ["quota.nearly_spent", "quota.spent", "credits.low", "overage.started"]
    data = ours.messages[-1]["data"]
    assert data["account"] == {"id": acme.pk, "slug": "acme", "external_id": "cus_1"}
    assert (data["meter"], data["amount"], data["used"]) == ("tokens", 1000, 1020)
    assert not staffs.messages
