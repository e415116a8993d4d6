"""What `usage()` calls overage is what the statement bills."""

import pytest

from tests.reporting.billing.books import go_to, run_at, spend, tokens
from tests.support.policy import make_plan


def shown(account):
    return [entry.overage for entry in account.usage()]


def billed(account):
    return account.statement().lines["tokens"].overage


@pytest.mark.parametrize(
    "larger",
    [
        tokens("2000/month", overage=None),
        tokens("2000/month"),
        tokens("2000/day", overage=None),
        tokens("2000/day", algorithm="sliding_window"),
        tokens("2000/day", algorithm="token_bucket"),
    ],
)
def test_earlier_overage_stays_after_an_upgrade(account_on, clock, larger):
    acme = account_on(tokens(overage=None))
    spend(acme, 1200)
    clock.advance(1)
    acme.change_plan(make_plan(larger, slug="pro"))
    assert shown(acme) == [200]
    assert billed(acme) == 200


def test_it_stays_after_a_reset(account_on, clock):
    acme = account_on(tokens(overage=None))
    spend(acme, 1200)
    clock.advance(1)
    acme.reset()
    assert shown(acme) == [billed(acme)] == [200]


def test_a_charge_past_a_quota_with_no_overage_shows_as_it_is_billed(account_on):
    acme = account_on(tokens())
    spend(acme, 1040)
    assert shown(acme) == [billed(acme)] == [40]


def test_only_the_quota_that_is_billed_shows_it(account_on):
    others = (tokens("5000/day"), tokens("5000/minute"), tokens("50/day", label="large"), "9/day")
    acme = account_on(tokens(overage=None), *others)
    spend(acme, 1200)
    assert {entry.amount: entry.overage for entry in acme.usage() if entry.overage} == {1000: 200}


def test_each_label_shows_its_own_after_an_upgrade(account_on, clock):
    acme = account_on(*(tokens("10/month", label=name, overage=None) for name in "abc"))
    spend(acme, 15, "a")
    spend(acme, 13, "b")
    clock.advance(1)
    larger = (tokens("20/month", label=name, overage=None) for name in "abc")
    acme.change_plan(make_plan(*larger, slug="pro"))
    assert {e.limit.label: e.overage for e in acme.usage()} == {"a": 5, "b": 3, "c": 0}
    assert billed(acme) == 8


@pytest.mark.parametrize(("rate", "later"), [("1000/day", (1, 16)), ("1000/month", (2, 1))])
def test_a_new_window_starts_with_none(account_on, rate, later):
    acme = account_on(tokens(rate, overage=None))
    spend(acme, 1200)
    run_at(1, 15, 13)
    go_to(*later)
    assert shown(acme) == [0]


@pytest.mark.parametrize("billing_day", [10, 20])
def test_it_follows_the_statement_through_a_change_of_billing_day(account_on, billing_day):
    acme = account_on(tokens(overage=None))
    spend(acme, 1200)
    run_at(1, 16)
    acme.billing_day = billing_day
    acme.save()
    for day in ((1, 17), (1, 25), (2, 2), (2, 25)):
        run_at(*day)
        spend(acme, 1)
        assert shown(acme) == [billed(acme)], day
