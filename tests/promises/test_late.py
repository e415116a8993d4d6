"""Usage that another process, or a slow call, hands in after its quota has been restored."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from ratelimits import limiter
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.limiter import reservations
from ratelimits.models import Checkpoint, Quota
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import collection
from ratelimits.reporting.usage.recovery import keeper, owed, restore
from ratelimits.reporting.usage.tallies import tallies
from tests.promises.ledger import DAY, HOUR, Limit
from tests.promises.machine import STARTS
from tests.promises.site import RECOVERY
from tests.support.policy import make_account, make_plan

MIDNIGHT = STARTS[2] + 3 * HOUR


class Customer:
    """Has used 10 units, which SQL knows of."""

    def __init__(self, site, limit):
        self.site, self.account = site, make_account(make_plan(limit))
        self.call(10)
        self.collect()
        site.wait(RECOVERY)

    def call(self, cost):
        assert limiter.admit(self.account, cost=cost)

    def hold_back(self):
        """Keeps the untallied usage out of batches until the returned function is called."""
        queues = tallies().events, tallies().charges
        held = [list(queue) for queue in queues]
        for queue in queues:
            queue.clear()
        return lambda: [queue.extend(own) for queue, own in zip(queues, held, strict=True)]

    def collect(self):
        self.site.clock.advance(0.01)
        periodic.run()
        self.site.clock.advance(0.01)

    def used(self):
        self.collect()
        (units,) = self.site.usage(self.account).values()
        return units


@pytest.mark.parametrize("backlog", [keeper.MAX_BYTES, -1], ids=["usual", "filling up"])
def test_a_slow_call_from_before_the_loss_is_added_while_others_are_on_their_way(
    site, monkeypatch, backlog
):
    customer = Customer(site, "1000/month")
    customer.call(30)
    slow = customer.hold_back()
    site.redis.client.flushall()
    customer.collect()
    customer.call(50)
    customer.hold_back()
    slow()
    monkeypatch.setattr(keeper, "MAX_BYTES", backlog)
    assert customer.used() == 90
    site.wait(HOUR)
    customer.collect()
    assert not Checkpoint.objects.exists()


def test_yesterdays_calls_are_not_added_to_today(site):
    customer = Customer(site, "1000/day")
    site.clock.set(MIDNIGHT - 0.8)
    customer.call(5)
    first = customer.hold_back()
    customer.call(30)
    second = customer.hold_back()
    site.redis.client.flushall()
    site.clock.set(MIDNIGHT + 0.1)
    customer.call(50)
    for hand_in in (first, second, customer.hold_back()):
        hand_in()
        assert customer.used() == 50


def test_a_bucket_is_not_given_what_had_drained(site):
    customer = Customer(site, {"rate": f"{DAY}/day", "algorithm": "token_bucket"})
    customer.call(100)
    slow = customer.hold_back()
    site.wait(200)
    customer.call(600)
    customer.collect()
    site.redis.client.flushall()
    customer.collect()
    customer.call(300)
    customer.hold_back()
    before = customer.used()
    slow()
    assert customer.used() == before


@pytest.mark.parametrize("ahead", [0, 5])
def test_an_estimate_that_ended_before_the_restore_is_freed_whatever_the_clocks_say(site, ahead):
    customer = Customer(site, "10000/month")
    reservation = limiter.reserve(customer.account, 1000)
    customer.collect()
    site.redis.client.flushall()
    with mock.patch.object(
        reservations, "clock", SimpleNamespace(now=lambda: site.clock.now + ahead)
    ):
        reservation.settle(100)
    end = customer.hold_back()
    customer.collect()
    end()
    assert customer.used() == 110


def test_an_estimate_that_a_dump_brings_back_is_freed(site):
    customer = Customer(site, "10000/month")
    reservation = limiter.reserve(customer.account, 1000)
    site.back_up_redis()
    reservation.settle(100)
    both = customer.hold_back()
    customer.collect()
    site.stop_redis()
    site.start_redis()
    site.wait(RECOVERY)
    both()
    assert customer.used() == 110


@pytest.mark.parametrize(("step", "method"), [(restore.repair, "restore"), (owed.charge, "amend")])
def test_what_redis_took_before_it_timed_out_is_not_added_again(site, step, method):
    customer, real = Customer(site, "1000/month"), getattr(store(), method)
    customer.call(500)
    slow = customer.hold_back()
    site.redis.client.flushall()
    customer.collect()
    slow()
    tallies().flush()
    collection.store_waiting()

    def times_out(*arguments):
        real(*arguments)
        raise Unavailable("Redis did not answer in time.")

    with mock.patch.object(store(), method, times_out), contextlib.suppress(Unavailable):
        step()
    assert customer.used() == 510


@pytest.mark.parametrize("amount", [10_000, 10], ids=["from the quota", "from credits"])
def test_an_estimate_is_freed_though_later_calls_hid_its_loss(site, amount):
    customer = Customer(site, f"{amount}/month")
    customer.account.credits.create(meter="cost", units=1000)
    reservation = limiter.reserve(customer.account, 100)
    customer.collect()
    site.redis.client.flushall()
    customer.call(500)
    later = customer.hold_back()
    customer.collect()
    later()
    reservation.settle(0)
    customer.collect()
    assert limiter.charge(customer.account, 0).remaining == amount + 1000 - 510


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_old_units_that_later_calls_hid_from_the_restore_free_at_their_own_time(site, algorithm):
    customer = Customer(site, {"rate": "1000/day", "algorithm": algorithm})
    site.wait(20 * HOUR)
    site.redis.client.flushall()
    customer.call(4)
    later = customer.hold_back()
    customer.collect()
    later()
    assert customer.used() == 14
    site.wait(5 * HOUR)
    assert customer.used() == 4


def test_a_restored_bucket_keeps_the_part_of_a_unit_that_had_drained(site):
    customer = Customer(site, {"rate": "24/day", "algorithm": "token_bucket"})
    site.wait(0.75 * HOUR)
    site.redis.client.flushall()
    assert customer.used() == 10
    site.wait(0.5 * HOUR)
    assert customer.used() == 9


def test_an_estimate_that_came_back_to_a_credit_alone_is_freed(site):
    customer = Customer(site, "10/month")
    customer.account.credits.create(meter="cost", units=1000)
    site.redis.client.flushall()
    customer.collect()
    reservation = limiter.reserve(customer.account, 100)
    customer.collect()
    reservation.settle(1)
    end = customer.hold_back()
    Quota.objects.filter(amount=1000).update(repair=Quota.Repair.RAISE)
    customer.collect()
    end()
    customer.collect()
    assert limiter.charge(customer.account, 0).remaining == 999


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log"])
@pytest.mark.parametrize("ends", ["before the restore", "before it is put back", "later"])
def test_an_estimate_that_sql_hears_of_late_counts_until_it_ends(site, algorithm, ends):
    customer = Customer(site, {"rate": "1000/day", "algorithm": algorithm})
    reservation = limiter.reserve(customer.account, 100)
    start = customer.hold_back()
    site.clock.advance(0.01)
    if ends == "before the restore":
        reservation.settle(1)
    end = customer.hold_back()
    Quota.objects.update(repair=Quota.Repair.REBUILD)
    customer.collect()
    site.clock.advance(RECOVERY)
    customer.call(500)
    if ends == "before it is put back":
        reservation.settle(1)
    others = customer.hold_back()
    start()
    assert customer.used() == 610 or ends != "later"
    reservation.settle(1)
    end()
    others()
    customer.collect()
    assert customer.used() == 511


def test_an_estimate_that_had_drained_is_not_owed_at_a_lower_rate(run):
    costs = [(4, "day", "fixed_window")]
    plans = [(costs, (120, "month", "token_bucket")), (costs, (25, "day", "token_bucket"))]
    run.open_an_account(STARTS[1], plans, "America/New_York", "month")
    run.change_plan(DAY)
    run.reserve(2)
    run.wait_for_the_end_of("month", early=True)
    run.charge(2, retried=False)
    run.change_plan(0)
    run.stop_redis("as it was")
    run.start_redis()
    run.set_time_zone("Asia/Kathmandu")
    run.edit_amount(1, 10)
    run.set_time_zone("America/New_York")
    run.settle(0, retried=True)
    run.periodic_run(1)


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log"])
def test_a_restored_estimate_does_not_come_back_while_its_end_is_on_its_way(site, algorithm):
    customer = Customer(site, {"rate": "2000/day", "algorithm": algorithm})
    reservation = limiter.reserve(customer.account, 1000)
    customer.collect()
    site.redis.client.flushall()
    site.wait(1)
    customer.call(1)
    site.wait(30)
    customer.call(1)
    tallies().flush()
    reservation.settle(100)
    customer.hold_back()
    assert customer.used() == 112


def test_a_rebuild_by_the_periodic_run_is_made_whole_without_waiting_for_the_next(site):
    customer = Customer(site, "1000/day")
    site.wait(30)
    customer.call(50)
    under_way = customer.hold_back()
    Quota.objects.update(repair=Quota.Repair.REBUILD)
    customer.collect()
    under_way()
    site.wait(RECOVERY)
    assert list(site.usage(customer.account).values()) == [60]


def test_an_estimate_that_a_restored_credit_cannot_find_is_freed(site):
    customer = Customer(site, {"rate": "10/month", "algorithm": "token_bucket"})
    customer.account.credits.create(meter="cost", units=1000)
    site.wait(1)
    reservation = limiter.reserve(customer.account, 100)
    customer.collect()
    site.redis.client.flushall()
    customer.call(500)
    later = customer.hold_back()
    customer.collect()
    later()
    site.wait(RECOVERY)
    reservation.settle(0)
    customer.collect()
    assert limiter.charge(customer.account, 0).remaining == 500


def test_a_bucket_that_was_rebuilt_empty_gives_back_an_estimate_that_was_on_its_way(run):
    plan = [(10, "month", "fixed_window")], (4, "month", "token_bucket")
    run.open_an_account(STARTS[2], [plan] * 2, "UTC", "day")
    run.begin_a_slow_call(1)
    run.freeze_redis(during="admit", size=3)
    run.start_redis()
    run.lose_redis_under_traffic(how="emptied", work="reserve")
    assert run.machine.site.usage(run.machine.account)[Limit("tokens", *plan[1][1:])] == 4


def test_a_new_period_that_took_over_during_a_restore_gets_the_rest(run):
    run.begin((25, "day", "leaky_bucket"))
    run.lose_redis_under_traffic(how="emptied", work="reserve")
    run.charge(4, retried=False)
    run.edit_period(which=1, period="month")
    run.lose_redis_under_traffic(how="rolled back", work="call")
    assert (
        run.machine.site.usage(run.machine.account)[Limit("tokens", "month", "leaky_bucket")] == 5
    )


def test_a_restored_hold_is_not_put_back_again_after_a_timeout(run):
    tokens, month = (9, "month", "sliding_window"), (120, "month", "sliding_window")
    plans = ([month], tokens), ([(25, "hour", "sliding_window")], tokens)
    run.open_an_account(STARTS[4], plans, "UTC", "day")
    run.begin_a_slow_call(120)
    run.empty_redis()
    run.change_plan(after=0)
    run.edit_period(which=0, period="minute")
    run.freeze_redis(during="gateway", size=1)
    run.change_plan(after=0)
    run.start_redis()
    assert run.machine.site.usage(run.machine.account)[Limit("cost", *month[1:])] == 121


def test_a_refund_that_a_restore_undid_reaches_the_algorithm_that_is_in_force(run):
    run.begin((120, "day", "sliding_window"))
    run.lose_redis_under_traffic(how="rolled back", work="reserve")
    run.edit_algorithm(which=1, algorithm="leaky_bucket")
    run.lose_redis_under_traffic(how="emptied", work="reserve")
    assert run.machine.site.usage(run.machine.account)[Limit("tokens", "day", "leaky_bucket")] == 10
