"""Buckets of a day or more, through edits. Each figure is plain arithmetic."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import DAY, HOUR
from tests.promises.site import RECOVERY, is_served
from tests.support.policy import keyed_client, make_account, make_plan

M = 1_000_000


def bucket(rate, **more):
    return {"rate": rate, "algorithm": "token_bucket", **more}


def used(client):
    return client.get("/limits/usage/").json()["limits"][0]["used"]


def wait(site, seconds):
    site.wait(seconds)
    periodic.run()


def edit(account, **fields):
    limit = account.plan.limits.get()
    vars(limit).update(fields)
    limit.save()


@pytest.mark.parametrize("how", ["edit", "plan", "override"])
@pytest.mark.parametrize("percent", [50, 200])
def test_a_new_amount_drains_it_from_the_edit_on(site, percent, how):
    account = make_account(make_plan(bucket(f"{300 * M}/month")))
    client, rate = keyed_client(account), f"{3 * M * percent}/month"
    assert is_served(client, 200 * M)
    wait(site, 9 * DAY)
    if how == "edit":
        edit(account, rate=rate)
    elif how == "plan":
        account.change_plan(make_plan(bucket(rate), slug="new"))
    else:
        account.overrides.create(percent=percent, reason="Test")
    wait(site, 4)
    assert used(client) == pytest.approx(110 * M, abs=2000)
    wait(site, 2 * DAY)
    assert used(client) == pytest.approx(110 * M - 20 * M * percent / 100, abs=2000)


def test_it_drains_at_the_plans_amount_again_once_an_override_ends(site):
    account = make_account(make_plan(bucket(f"{300 * M}/month")))
    override, client = account.overrides.create(percent=200, reason="Test"), keyed_client(account)
    assert is_served(client, 200 * M)
    wait(site, 2 * DAY)
    override.delete()
    wait(site, 4)
    wait(site, 2 * DAY)
    assert used(client) == pytest.approx((200 - 40 - 20) * M, abs=2000)


@pytest.mark.parametrize("per", ["account", "ip"])
def test_a_window_takes_over_what_it_has_drained_too(site, per):
    account = make_account(make_plan(bucket(f"{M}/day", per=per)))
    client = keyed_client(account)
    wait(site, 3 * HOUR)  # until midnight
    for _ in range(20):
        wait(site, HOUR)
        assert is_served(client, 40_000)
    edit(account, algorithm="fixed_window")
    site.wait(4)
    assert used(client) == 800_000


@pytest.mark.parametrize("hours", [0.01, 6])
def test_a_raised_one_gains_what_would_be_left_of_the_rest(site, hours):
    account = make_account(make_plan(f"{30 * M}/month"))
    client = keyed_client(account)
    assert is_served(client, 5 * M)
    account.change_plan(make_plan(bucket(f"{M}/day"), slug="small"))
    wait(site, hours * HOUR)
    assert is_served(client, 1)
    wait(site, 1)
    account.change_plan(make_plan(bucket(f"{6 * M}/day"), slug="large"))
    assert used(client) == pytest.approx(5 * M - hours * M / 4, abs=1000)


@pytest.mark.parametrize("old", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_raise_brings_back_nothing_that_it_has_drained(site, old):
    account = make_account(make_plan({"rate": f"{30 * M}/month", "algorithm": old}))
    client = keyed_client(account)
    assert is_served(client, 100_000)
    account.change_plan(make_plan(bucket(f"{M}/day", burst=50_000), slug="small"))
    for _ in range(10):
        wait(site, HOUR / 2)
        assert is_served(client, 15_000)
    account.overrides.create(percent=200, reason="Test")
    wait(site, 4)
    assert used(client) == pytest.approx(15_000, abs=100)


@pytest.mark.parametrize("how", ["edit", "override"])
def test_one_that_was_cut_to_nothing_drains_again_once_that_is_undone(site, how):
    account = make_account(make_plan(bucket("24000/day")))
    client = keyed_client(account)
    assert is_served(client, 24_000)
    if how == "edit":
        edit(account, rate="0/day")
    else:
        account.overrides.create(percent=0, reason="Test")
    wait(site, 4)
    wait(site, HOUR)
    edit(account, rate="24000/day")
    account.overrides.all().delete()
    wait(site, 4)
    wait(site, 10 * HOUR)
    assert used(client) == pytest.approx(14_000, abs=5)


def test_a_refusal_starts_the_new_amount_so_its_retry_after_is_true(site):
    account = make_account(make_plan(bucket("100/day", burst=100, per="ip")))
    client = keyed_client(account)
    assert is_served(client, 100)
    edit(account, rate="24000/day")
    refusal = client.get("/api/middleware/?cost=50")
    assert refusal["Retry-After"] == "180"
    site.wait(180)
    assert is_served(client, 50)


def test_a_lowered_one_is_remembered_until_it_has_drained(site):
    account = make_account(make_plan(bucket("24000/day")))
    client = keyed_client(account)
    assert is_served(client, 20_000)
    edit(account, rate="12000/day")
    wait(site, 4)
    wait(site, 30 * HOUR)
    assert used(client) == pytest.approx(5000, abs=5)


@pytest.mark.parametrize(("estimates", "taken"), [([2], 2), ([4, 5], 9), ([7, 7], 10)])
def test_a_shorter_bucket_keeps_the_reservations_that_it_had_room_for(site, estimates, taken):
    def plan(slug, rate, **options):
        return make_plan({"rate": rate, "meter": "tokens", **options}, slug=slug)

    account = make_account(plan("monthly", "120/month"))
    limiter.charge(account, 30, meter="tokens")
    wait(site, 8 * DAY)  # long enough for a weekly bucket to drain
    reservations = [limiter.reserve(account, units, meter="tokens") for units in estimates]
    site.wait(1)
    account.change_plan(plan("weekly", "10/week", burst=10))
    site.wait(1)
    limiter.charge(account, 12, meter="tokens")
    site.run_for(periodic.INTERVAL)
    for reservation, units in zip(reservations, estimates, strict=True):
        reservation.settle(units)
    site.run_for(periodic.INTERVAL)
    assert [quota.used for quota in account.usage()] == [12 + taken]
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert [quota.used for quota in account.usage()] == [12 + taken]
