"""A quota includes its amount in every period, however much overage is served beside it."""

import re

import pytest
from django.core.exceptions import ValidationError

from ratelimits import limiter
from ratelimits.models import Controls
from ratelimits.reporting import periodic
from tests.promises.ledger import DAY, HOUR
from tests.support.policy import make_account, make_plan


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_a_client_at_twice_its_quota_is_billed_for_the_rest_alone(site, algorithm):
    account = make_account(make_plan({"rate": "4/day", "algorithm": algorithm, "overage": None}))
    for call in range(3 * 8):
        assert limiter.admit(account)
        site.wait(3 * HOUR)
        if call % 6 == 5:
            periodic.run()
    line = account.statement().lines["cost"]
    assert (line.used, line.included) == (3 * 8, 3 * 4)


def paid(site, account):
    """From credits, and as overage."""
    site.run_for(periodic.INTERVAL)
    line = account.statement().lines["cost"]
    return line.from_credits, line.overage


def upgraded(site, cap=None):
    """With 10 included and 15 of overage, and now on a plan of 20."""
    old = make_plan({"rate": "10/month", "overage": None})
    account = make_account(old, contact_email="it@acme.example")
    assert limiter.admit(account, cost=25)
    site.run_for(periodic.INTERVAL)
    account.change_plan(make_plan({"rate": "20/month", "overage": cap}, slug="larger"))
    site.wait(1)
    return account


def test_credits_pay_for_nothing_that_a_larger_plan_includes(site):
    account = upgraded(site)
    account.credits.create(meter="cost", units=8)
    assert limiter.admit(account, cost=12)
    assert paid(site, account) == (2, 15)
    assert [(use.used, use.credits) for use in account.usage()] == [(35, 6)]


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_nor_for_what_a_sliding_quota_includes_again(site, algorithm):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm, "overage": None}))
    for _ in range(2):
        assert limiter.admit(account, cost=10)
        site.wait(13 * HOUR)
    account.credits.create(meter="cost", units=8)
    assert limiter.admit(account, cost=10)
    assert paid(site, account) == (0, 10)
    assert account.usage()[0].credits == 8


@pytest.mark.parametrize(("cap", "told"), [(None, []), (0, ["100%"])])
def test_a_larger_plan_is_spent_only_if_it_includes_or_serves_no_more(site, mailoutbox, cap, told):
    Controls(email_customers=True).save()
    account = upgraded(site, cap)
    mailoutbox.clear()
    limiter.charge(account, 1)
    site.run_for(2 * periodic.INTERVAL)
    assert [re.findall(r"\d+%|$", mail.subject)[0] for mail in mailoutbox] == told


def test_a_bucket_is_spent_though_it_has_refilled_a_little_by_the_next_run(site, mailoutbox):
    Controls(email_customers=True).save()
    plan = make_plan({"rate": "1000000/month", "algorithm": "token_bucket"})
    assert limiter.admit(make_account(plan, contact_email="it@acme.example"), cost=1_000_000)
    site.run_for(2 * periodic.INTERVAL)
    assert ["100%" in mail.subject for mail in mailoutbox] == [True]


def test_a_days_overage_is_not_billed_again_by_the_month_beside_it(site):
    account = make_account(make_plan({"rate": "10/day", "overage": None}, "1000/month"))
    for _ in range(3):
        site.wait(DAY)
        assert limiter.admit(account, cost=20)
    site.wait(1)
    account.change_plan(make_plan({"rate": "50/month", "overage": None}, slug="monthly"))
    site.wait(1)
    assert limiter.admit(account, cost=21)
    assert paid(site, account) == (0, 3 * 10 + 1)


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log", "token_bucket"])
def test_a_credit_does_not_turn_a_debt_into_overage(site, algorithm):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=1)
    limiter.charge(account, 30)
    assert paid(site, account) == (1, 0)


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
def test_a_prepaid_plan_bills_what_its_credits_did_not_cover(site, algorithm):
    account = make_account(make_plan({"rate": "0/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=1)
    limiter.charge(account, 30)
    assert paid(site, account) == (1, 29)


@pytest.mark.parametrize("bucket", [{"algorithm": "token_bucket"}, {"burst": 20}])
def test_a_bucket_cannot_have_overage(db, bucket):
    with pytest.raises(ValidationError, match="no period to count overage in"):
        make_plan({"rate": "3000/month", "overage": 100, **bucket})


@pytest.mark.parametrize("beside", [[], ["100000/day"]])
def test_credits_pay_once_for_each_burst_past_a_small_bucket(site, beside):
    account = make_account(make_plan({"rate": "7200/month", "burst": 20}, *beside))
    account.credits.create(meter="cost", units=1000)
    site.wait(3 * HOUR)  # to midnight, so that all of this is in one sixtieth of the month
    for _ in range(3):
        for _ in range(3):
            assert limiter.admit(account, cost=20)
            site.wait(1)
        site.wait(3 * HOUR)
    assert paid(site, account) == (3 * 40, 0)
    assert account.usage()[0].credits == 1000 - 3 * 40


@pytest.mark.parametrize(
    ("algorithm", "hours", "meanwhile"),
    [("token_bucket", 12, 5), ("sliding_window", 25, 10), ("sliding_log", 25, 10)],
)
def test_a_long_job_pays_nothing_for_room_that_it_had_freed(site, algorithm, hours, meanwhile):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=100)
    ticket = limiter.reserve(account, 10).ticket
    site.wait(hours * HOUR)
    assert limiter.admit(account, cost=meanwhile).from_credits == 0
    site.run_for(periodic.INTERVAL)
    limiter.settle(ticket, 10)
    assert paid(site, account) == (0, 0)


def test_nor_does_one_on_a_bucket_that_stays_busy(site):
    account = make_account(make_plan({"rate": "7200/month", "burst": 20}))
    account.credits.create(meter="cost", units=100)
    site.wait(3 * HOUR)
    assert limiter.admit(account, cost=10)
    ticket = limiter.reserve(account, 5).ticket
    for _ in range(3):
        site.wait(HOUR / 2)
        assert limiter.admit(account, cost=5).from_credits == 0
    site.run_for(periodic.INTERVAL)
    limiter.settle(ticket, 5)
    assert paid(site, account) == (0, 0)


@pytest.mark.parametrize("meanwhile", [0, 1])
@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_long_jobs_pay_for_what_was_past_the_quota_when_they_began(site, algorithm, meanwhile):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm, "overage": None}))
    assert limiter.admit(account, cost=4)
    tickets = [limiter.reserve(account, 10).ticket for _ in range(3)]
    for _ in range(2):
        site.wait(25 * HOUR)
        assert not meanwhile or limiter.admit(account, cost=meanwhile)
        site.run_for(periodic.INTERVAL)
    for ticket in tickets:
        limiter.settle(ticket, 10)
        site.run_for(periodic.INTERVAL)
    assert paid(site, account) == (0, 4 + 30 - 10)


def test_a_call_just_after_room_frees_is_not_dated_by_another_accounts(site):
    plan = make_plan({"rate": "10/day", "algorithm": "sliding_log", "overage": None})
    account, other = (make_account(plan, slug=slug) for slug in ("daily", "other"))
    site.wait(10)
    assert limiter.admit(account, cost=10)
    site.wait(DAY - 1 / 8)
    assert limiter.admit(other)
    site.clock.advance(1 / 4)  # in the same batch
    assert limiter.admit(account, cost=10).overage == 0
    assert paid(site, account) == (0, 0)


def test_a_ceiling_beside_daily_overage_warns_by_all_that_it_counts(site, mailoutbox):
    Controls(email_customers=True).save()
    plan = make_plan({"rate": "10/day", "overage": None}, "100/month")
    assert limiter.admit(make_account(plan, contact_email="it@acme.example"), cost=85)
    site.run_for(2 * periodic.INTERVAL)
    assert sum("85%" in mail.subject or "80%" in mail.subject for mail in mailoutbox) == 1


def a_month_after_a_spent_day(site, algorithm, **month):
    """Its 10 a day became 12 a month once that day was over, and it was served 7 at once."""
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm}))
    assert limiter.admit(account, cost=10)
    site.run_for(periodic.INTERVAL)
    site.wait(2 * DAY)
    periodic.run()
    limit = account.plan.limits.get()
    vars(limit).update(rate="12/month", algorithm="fixed_window", **month)
    limit.save()
    assert limiter.admit(account, cost=7)
    return account


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_day_that_is_counted_late_causes_no_overage_where_none_is_sold(site, algorithm):
    account = a_month_after_a_spent_day(site, algorithm)
    assert paid(site, account) == (0, 0)
    assert not limiter.admit(account)
    site.wait(1)
    limiter.charge(account, 2)
    assert paid(site, account) == (0, 2)


@pytest.mark.parametrize(("cap", "billed"), [(None, 5), (8, 5), (2, 2)])
def test_a_day_that_is_counted_late_is_billed_only_up_to_the_cap(site, cap, billed):
    account = a_month_after_a_spent_day(site, "fixed_window", overage=cap)
    assert paid(site, account) == (0, billed)
