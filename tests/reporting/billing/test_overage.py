"""Which quota a unit is billed past, and what becomes of units that are reported late."""

import pytest
from django.core.exceptions import ValidationError

from ratelimits import limiter
from ratelimits.models import Controls, Endpoint, Limit, Override
from ratelimits.reporting import periodic
from tests.reporting.billing.books import go_to, grant, paid, run_at, spend, tokens, utc
from tests.support.policy import make_plan, statuses

SOFT_MONTH, SOFT_LABEL = tokens(overage=None), tokens("10/day", label="large", overage=5)


@pytest.mark.parametrize("on_every_plan", [None, "first", "second"])
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (SOFT_MONTH, tokens("100/day", overage=5), "billed past only one quota"),
        (SOFT_MONTH, SOFT_LABEL, "a meter of its own"),
        (SOFT_LABEL, tokens(), "a meter of its own"),
    ],
)
def test_quotas_that_cannot_be_billed_exactly_are_refused(db, first, second, words, on_every_plan):
    plan = make_plan()
    Limit.objects.create(plan=None if on_every_plan == "first" else plan, **first)
    with pytest.raises(ValidationError, match=words):
        Limit.objects.create(plan=None if on_every_plan == "second" else plan, **second)


def test_other_plans_meters_and_kinds_of_limit_stand_beside_overage(db):
    make_plan(SOFT_LABEL, tokens("9/minute"), tokens(per="key"), slug="other")
    beside = [tokens("9/day", label="large"), tokens("99/day", overage=5, shadow=True)]
    plan = make_plan(SOFT_MONTH, *beside, {"rate": "5/day", "overage": 5})
    limit = plan.limits.first()
    limit.plan, limit.meter = None, "images"
    limit.save()
    assert Limit.objects.count() == 7


def test_overage_on_one_endpoint_is_refused(db):
    with pytest.raises(ValidationError, match="quota on all endpoints"):
        Limit.objects.create(endpoint=Endpoint.objects.create(match="/api/*"), **SOFT_MONTH)


def test_each_label_has_overage_of_its_own(account_on):
    acme = account_on(*(tokens("10/month", label=name, overage=None) for name in "ab"))
    spend(acme, 15, "a")
    spend(acme, 13, "b")
    assert paid(acme.statement()) == (28, 20, 0, 8)


def test_nothing_is_overage_while_credits_remain(account_on):
    acme = account_on(tokens("100/day", overage=None), tokens("120/month"))
    grant(acme, 500)
    spend(acme, 110)
    go_to(1, 16)
    spend(acme, 100)
    assert paid(acme.statement()) == (210, 200, 10, 0)


def test_overage_on_two_plans_in_one_minute_adds_up(account_on, clock):
    acme = account_on(tokens("100/day", overage=None))
    spend(acme, 130)
    clock.advance(1)
    acme.change_plan(make_plan(tokens("200/month", overage=None), slug="monthly"))
    spend(acme, 120)
    assert paid(acme.statement()) == (250, 200, 0, 50)


@pytest.mark.parametrize("rate", ["1000/month", "1000/day"])
def test_after_an_upgrade_the_whole_new_quota_is_included(account_on, clock, rate):
    acme = account_on(tokens(rate, overage=None))
    spend(acme, 1200)
    clock.advance(1)
    acme.change_plan(make_plan(tokens("2000/month", overage=None), slug="pro"))
    spend(acme, 1000)
    assert paid(acme.statement()) == (2200, 2000, 0, 200)
    spend(acme, 30)
    assert paid(acme.statement()) == (2230, 2000, 0, 230)


@pytest.mark.parametrize("credits", [0, 80])
@pytest.mark.parametrize("rates", [["200/day"], ["200/day", "900/week"], ["200/week", "900/day"]])
def test_back_on_a_plan_the_whole_of_its_quota_is_included(account_on, clock, rates, credits):
    acme = account_on(tokens("1000/month", overage=None))
    monthly = acme.plan
    spend(acme, 100)
    clock.advance(1)
    acme.change_plan(make_plan(tokens(rates[0], overage=None), *map(tokens, rates[1:]), slug="s"))
    if credits:
        grant(acme, credits)
    spend(acme, 100 + credits + 50)
    assert paid(acme.statement()) == (250 + credits, 200, credits, 50)
    clock.advance(1)
    acme.change_plan(monthly)
    periodic.run()
    assert acme.usage()[0].used == 250
    spend(acme, 800)
    assert paid(acme.statement()) == (1050 + credits, 1000, credits, 50)


def test_a_cap_that_comes_back_counts_what_credits_paid_for(account_on, clock):
    acme = account_on(tokens("0/month"), tokens("100/day"))
    capped = acme.plan
    grant(acme, 500)
    spend(acme, 10)
    clock.advance(1)
    acme.change_plan(make_plan(tokens("0/month"), slug="uncapped"))
    spend(acme, 60)
    clock.advance(1)
    acme.change_plan(capped)
    periodic.run()
    assert {entry.amount: entry.used for entry in acme.usage()} == {0: 0, 100: 70}


def test_after_a_downgrade_what_the_old_quota_included_is_no_overage(account_on, clock):
    acme = account_on(tokens("2000/month", overage=None))
    spend(acme, 1500)
    clock.advance(1)
    acme.change_plan(make_plan(tokens(overage=None), slug="small"))
    spend(acme, 100)
    assert acme.usage()[0].overage == acme.statement().lines["tokens"].overage == 100


@pytest.mark.parametrize("used_meanwhile", [0, 1])
@pytest.mark.parametrize("rate", ["1000/day", "1000/month"])
def test_usage_that_is_months_late_is_paid_as_it_was_served(account_on, rate, used_meanwhile):
    acme = account_on(tokens(rate, overage=None))
    spend(acme, 900)
    jobs = [limiter.reserve(acme, 150, meter="tokens") for _ in range(2)]
    for month in (2, 3, 4):
        run_at(month, 20)
        if used_meanwhile:
            spend(acme, used_meanwhile)
    for job in jobs:
        job.settle(150)
        periodic.run()
    assert paid(acme.statement()) == (300 + used_meanwhile, 100 + used_meanwhile, 0, 200)
    assert paid(acme.statement(utc(1, 15))) == (900, 900, 0, 0)


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window"])
def test_usage_in_flight_at_a_reset_is_paid_as_it_was_served(account_on, clock, algorithm):
    acme, jobs = account_on(tokens("1000/day", overage=None, algorithm=algorithm)), []
    grant(acme, 50)
    for units in (900, 800):
        spend(acme, units)
        jobs.append(limiter.reserve(acme, 300, meter="tokens"))
        clock.advance(5)
        acme.reset()
        clock.advance(5)
    for job in jobs:
        job.settle(300)
    assert paid(acme.statement()) == (2300, 2000, 50, 250)
    assert acme.usage()[0].used == 0


def test_a_task_is_charged_on_the_plan_and_credits_of_the_time_when_it_runs(account_on, rf, clock):
    acme = account_on(tokens(overage=None))
    withdrawn = grant(acme, 500)
    ticket = limiter.ticket(rf.get("/api/lookup/", HTTP_X_API_KEY=acme.client.secret))
    withdrawn.delete()
    grant(acme, 70)
    acme.change_plan(make_plan(tokens("2000/month", overage=None), slug="pro"))
    clock.advance(60)
    spend(ticket, 2100)
    assert paid(acme.statement()) == (2100, 2000, 70, 30)
    assert acme.statement().lines["tokens"].by_plan == {"pro": 2100}


def test_a_bucket_that_is_cut_to_nothing_is_billed_and_reset(account_on, clock):
    acme = account_on(tokens("10/day", algorithm="token_bucket"))
    acme.credits.create(meter="tokens", units=7)
    Override.objects.create(account=acme, percent=0, ends_at=None, reason="Unpaid")
    spend(acme, 7)
    clock.advance(1)
    acme.reset()
    assert paid(acme.statement()) == (7, 0, 7, 0)


def test_a_quota_of_long_ago_does_not_hide_the_use_that_a_new_plan_takes_over(account_on):
    acme = account_on(tokens())
    spend(acme, 900)
    run_at(4, 10)
    acme.change_plan(make_plan(tokens("100/day"), slug="daily"))
    spend(acme, 80)
    run_at(4, 10, 1)
    acme.change_plan(make_plan(tokens("100/week", overage=None), slug="weekly"))
    assert spend(acme, 50).overage == 30
    assert paid(acme.statement()) == (130, 100, 0, 30)


@pytest.mark.parametrize("who", ["acme", "12", "{}", 12, None])
def test_a_charge_says_whom_it_can_be_made_to(db, who):
    with pytest.raises((TypeError, ValueError), match="a request, a ticket or an Account"):
        spend(who, 5)


def test_a_callers_ticket_settles_nothing(account_on, rf):
    ticket = limiter.ticket(rf.get("/api/lookup/", HTTP_X_API_KEY=account_on().client.secret))
    for wrong in (ticket, "job-81"):
        with pytest.raises(ValueError, match="not a reservation's ticket"):
            limiter.settle(wrong, 5)


def test_a_meter_must_be_named(account_on):
    with pytest.raises(ValueError, match="meter's name"):
        limiter.charge(account_on(), 5, meter=None)


def test_a_prepaid_plan_that_never_had_credits_includes_nothing(account_on):
    acme = account_on(tokens("0/month"))
    spend(acme, 40)
    assert paid(acme.statement()) == (40, 0, 0, 40)


def test_billing_goes_on_while_every_limit_is_in_shadow(account_on, clock, host):
    acme = account_on({"rate": "2/month", "overage": 3}, tokens(overage=None))
    grant(acme, 2, meter="cost")
    grant(acme, 50)
    controls = Controls.load()
    controls.shadow_all = True
    controls.save()
    assert statuses(acme.client, 8) == [200] * 8
    assert spend(acme, 1020).from_credits == 20
    periodic.run()
    controls.shadow_all = False
    controls.save()
    clock.advance(1)
    assert (spend(acme, 100).overage, statuses(acme.client, 1)) == (70, [429])
    assert paid(acme.statement(), "cost") == (8, 2, 2, 4)
    assert paid(acme.statement()) == (1120, 1000, 50, 70)
