import itertools

import pytest
from django.db import transaction
from django.template import Context, Template

from ratelimits import limiter
from ratelimits.models import Account, Endpoint, Limit, Statement
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.signals import statement_closed
from tests.reporting.billing.books import go_to, grant, paid, run_at, spend, tokens, utc
from tests.support.policy import make_account, make_plan, statuses


@pytest.fixture
def heard():
    statements = []

    def receiver(statement, **kwargs):
        statements.append(statement)

    statement_closed.connect(receiver)
    yield statements
    statement_closed.disconnect(receiver)


def periods(account):
    rows = list(account.statements.order_by("starts_at"))
    assert all(a.ends_at == b.starts_at for a, b in itertools.pairwise(rows))
    return [(s.starts_at, s.ends_at, s.lines["tokens"].used) for s in rows if s.closed]


def test_a_meter_named_like_a_dicts_method_is_a_meter(account_on):
    acme = account_on()
    limiter.charge(acme, 7, meter="items")
    statement = acme.statement()
    assert [statement.lines[meter].used for meter in ("items", "values")] == [7, 0]
    page = Template(
        "{% load ratelimits_tags %}{{ lines.items.used }} {{ lines.values.used }} "
        "{% for meter, line in lines|pairs %}{% if line.used %}{{ meter }}{% endif %}{% endfor %}"
    )
    assert page.render(Context({"lines": statement.lines})) == "7 0 items"


def test_a_line_for_each_meter(account_on):
    acme = account_on(tokens(overage=500))
    Endpoint.objects.create(match="/api/lookup/", cost=5)
    grant(acme, 100)
    statuses(acme.client, 3)
    spend(acme, 900, "large")
    spend(acme, 350, "small")
    limiter.charge(acme, 7, meter="images")
    run_at(2, 1, 1)
    statement = acme.statement(utc(1, 31, 23, 59))
    assert statement.closed and list(statement.lines) == ["cost", "images", "requests", "tokens"]
    assert paid(statement) == (1250, 1000, 100, 150)
    assert statement.lines["tokens"].by_label == {"large": 900, "small": 350}
    assert [paid(statement, meter) for meter in ("requests", "cost", "images", "unused")] == [
        (units, units, 0, 0) for units in (3, 15, 7, 0)
    ]


def test_periods_follow_the_billing_day_in_a_half_hour_zone(account_on, clock):
    acme = account_on(tokens("10/month", overage=None), billing_day=31, time_zone="Asia/Kolkata")
    clock.set(utc(1, 30, 18, 30).timestamp() - 0.001)
    spend(acme, 11)
    go_to(1, 30, 18, 30)
    spend(acme, 12)
    run_at(3, 1)
    assert [row[1:] for row in periods(acme)] == [
        (utc(1, 30, 18, 30), 11),
        (utc(2, 27, 18, 30), 12),
    ]
    assert [s.lines["tokens"].overage for s in acme.statements.filter(closed=True)] == [2, 1]
    assert acme.statement(utc(2, 5)).period == "2031-01-31 \u2013 2031-02-27"


def test_it_closes_once_its_usage_is_in_and_is_announced_once(account_on, heard):
    acme = account_on()
    spend(acme, 5)
    run_at(2, 1, 0, 5)
    assert not acme.statement(utc(1, 20)).closed and not heard
    assert acme.statement().starts_at == utc(2, 1)
    run_at(2, 1, 0, 15)
    periodic.run()
    assert [(s.account, s.closed, paid(s)) for s in heard] == [(acme, True, (5, 5, 0, 0))]


def test_a_receiver_that_fails_holds_up_no_other_statement(account_on, heard, caplog):
    def broken(**kwargs):
        raise RuntimeError("the provider is down")

    account_on(), account_on(slug="other")
    periodic.run()
    statement_closed.connect(broken)
    run_at(2, 2)
    statement_closed.disconnect(broken)
    assert len(heard) == 2 and "the provider is down" in caplog.text


def test_a_closed_one_never_changes_or_expires(account_on, clock):
    acme = account_on(tokens(overage=None), external_id="cus_1")
    spend(acme, 1200)
    run_at(2, 2)
    Limit.objects.update(rate="5/month")
    Account.objects.update(name="Renamed", external_id="cus_2", billing_day=9)
    clock.advance(3 * 365 * 86400)
    periodic.run()
    statement = acme.statement(utc(1, 20))
    assert (statement.name, statement.external_id) == ("Acme", "cus_1")
    assert paid(statement) == (1200, 1000, 0, 200)
    with pytest.raises(TypeError, match="cannot be edited"):
        statement.save()


def test_late_usage_goes_on_the_next_one_and_is_paid_as_it_was_served(account_on):
    acme = account_on(tokens(overage=None))
    spend(acme, 900)
    go_to(1, 31, 23)
    job = limiter.reserve(acme, 300, meter="tokens")
    run_at(2, 3)
    spend(acme, 10)
    job.settle(300)
    assert paid(acme.statement(utc(1, 20))) == (900, 900, 0, 0)
    assert paid(acme.statement()) == (310, 110, 0, 200)
    assert acme.statement().lines["tokens"].late == 300


def test_usage_that_comes_after_the_next_periods_is_still_on_its_own(account_on):
    acme = account_on(tokens(overage=None))
    credit = grant(acme, 50)
    go_to(1, 31, 23, 59)
    spend(acme, 900)
    job = limiter.reserve(acme, 300, meter="tokens")
    go_to(2, 1)
    spend(acme, 10)
    periodic.run()
    job.settle(300)
    run_at(2, 1, 1)
    assert paid(acme.statement(utc(1, 20))) == (1200, 1000, 50, 150)
    assert paid(acme.statement()) == (10, 10, 0, 0)
    credit.refresh_from_db()
    assert credit.remaining == 0


def test_a_change_of_plan_is_shown(account_on):
    acme = account_on(tokens(overage=None))
    spend(acme, 1100)
    acme.change_plan(make_plan(tokens("2000/month", overage=None), slug="pro"), at=utc(1, 20))
    go_to(1, 21)
    spend(acme, 1000)
    run_at(2, 2)
    statement = acme.statement(utc(1, 2))
    assert [(t.plan_name, t.ends_at) for t in statement.terms] == [
        ("Acme-Plan", utc(1, 20)),
        ("Pro", utc(2, 1)),
    ]
    assert statement.lines["tokens"].by_plan == {"acme-plan": 1100, "pro": 1000}
    assert paid(statement) == (2100, 2000, 0, 100)


def test_a_job_that_fitted_is_not_overage_when_it_ends_after_an_upgrade(account_on):
    acme = account_on(tokens(overage=None))
    job = limiter.reserve(acme, 900, meter="tokens")
    go_to(1, 16)
    acme.change_plan(make_plan(tokens("2000/month", overage=None), slug="pro"))
    grant(acme, 500)
    assert spend(acme, 1200).from_credits == 100
    periodic.run()
    job.settle(900)
    assert paid(acme.statement()) == (2100, 2000, 100, 0)


def test_reading_one_in_a_transaction_that_rolls_back_loses_nothing(account_on, redis_server):
    acme = account_on()
    spend(acme, 5)
    with transaction.atomic():
        assert acme.statement().lines["tokens"].used == 5
        transaction.set_rollback(True)
    assert acme.statement().lines["tokens"].used == 5


def test_a_new_billing_day_shortens_the_next_period_and_its_quota(account_on):
    acme = account_on(tokens("3100/month", overage=None))
    spend(acme, 1)
    run_at(1, 16)
    acme.billing_day = 11
    acme.save()
    spend(acme, 2)
    go_to(2, 5)
    assert spend(acme, 1400).overage == 400  # ten days of 31
    run_at(2, 11)
    spend(acme, 8)
    run_at(3, 12)
    assert periods(acme) == [
        (utc(1, 1), utc(2, 1), 3),
        (utc(2, 1), utc(2, 11), 1400),
        (utc(2, 11), utc(3, 11), 8),
    ]
    assert paid(acme.statement(utc(2, 5))) == (1400, 1000, 0, 400)
    assert [terms.billing_day for terms in acme.statement(utc(1, 5)).terms] == [1, 11]


@pytest.mark.parametrize(("day", "end"), [(15, utc(2, 15)), (20, utc(1, 20))])
def test_an_unused_period_takes_a_new_billing_day_at_once(account_on, day, end):
    acme = account_on(tokens())
    periodic.run()
    acme.billing_day = day
    acme.save()
    spend(acme, 5)
    assert acme.statement().ends_at == acme.usage()[0].resets_at == end
    run_at(end.month, end.day, 1)
    assert periods(acme)[-1][1:] == (end, 5)


def test_a_charge_past_a_daily_cap_inside_the_months_quota_is_included(account_on):
    acme = account_on(tokens("100/day"), tokens())
    spend(acme, 150)
    assert paid(acme.statement()) == (150, 150, 0, 0)


def test_a_reset_keeps_what_was_billed(account_on, clock):
    acme = account_on(tokens(overage=None))
    spend(acme, 1100)
    tallies().flush()
    tallies().keeper.save()
    clock.advance(5)
    acme.reset()
    spend(acme, 500)
    assert paid(acme.statement()) == (1600, 1500, 0, 100)


def test_a_run_that_comes_months_late_closes_every_period(account_on):
    acme = account_on()
    spend(acme, 5)
    go_to(3, 5)
    spend(acme, 7)
    assert acme.statement().lines["tokens"].used == 7
    run_at(4, 2)
    assert [used for *_, used in periods(acme)] == [5, 0, 7]


def test_a_deleted_account_gets_its_last_statement(account_on, heard):
    acme = account_on(external_id="cus_1")
    spend(acme, 5)
    run_at(2, 2)
    spend(acme, 7)
    acme.delete()
    run_at(4, 2)
    assert [(s.external_id, s.lines["tokens"].used) for s in heard] == [("cus_1", 5), ("cus_1", 7)]
    assert Statement.objects.count() == 2


def test_a_time_before_the_first_has_an_empty_one(account_on):
    acme = account_on()
    spend(acme, 5)
    statement = acme.statement(utc(1, 1).replace(year=2020))
    assert (statement.period, paid(statement)) == ("2020-01-01 \u2013 2020-01-31", (0, 0, 0, 0))


@pytest.mark.parametrize("at", [utc(1, 5).replace(tzinfo=None), "2031-01-05"])
def test_a_time_must_be_one(account_on, at):
    with pytest.raises(ValueError, match="datetime with a time zone"):
        account_on().statement(at)


def test_closing_takes_no_query_for_each_account(db, clock, django_assert_max_num_queries):
    plan = make_plan()
    for number in range(120):
        make_account(plan, f"c{number}")
    periodic.run()
    with django_assert_max_num_queries(120):
        run_at(2, 2)
    assert Statement.objects.filter(closed=True).count() == 120
