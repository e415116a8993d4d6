"""What one limit hands to the next, when Redis fails between them."""

import pytest

from tests.promises.ledger import HOUR, Limit
from tests.promises.machine import STARTS

TOKENS = (120, "minute", "fixed_window")


def begin(run, first, second):
    """With these limits on cost, at 21:00 UTC."""
    run.open_an_account(STARTS[2], [(first, TOKENS), (second, TOKENS)], "UTC", "month")


def used(run, *limit):
    return run.machine.site.usage(run.machine.account)[Limit("cost", *limit)]


def test_a_bucket_drains_a_fixed_windows_charge_from_when_it_was_made(run):
    begin(run, [(24, "day", "fixed_window")], [(24, "day", "token_bucket")])
    run.call("admit", 1)
    run.stop_redis("as it was")
    run.wait(2 * HOUR)
    run.call("admit", 3)
    run.change_plan(0)
    run.start_redis()
    assert used(run, "day", "token_bucket") == 3


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_a_sliding_quota_frees_a_fixed_windows_charge_a_period_after_it(run, algorithm):
    begin(run, [(10, "day", "fixed_window")], [(10, "day", algorithm)])
    run.call("admit", 1)
    run.wait(2 * HOUR)
    run.call("admit", 9)
    run.stop_redis("from an old dump")
    run.change_plan(0)
    run.start_redis()
    run.wait(23 * HOUR)
    assert used(run, "day", algorithm) == 9


def test_a_charge_is_not_dated_by_the_edit_that_opened_its_window(run):
    begin(run, [(120, "month", "token_bucket")], [(120, "month", "fixed_window")])
    run.wait(4 * HOUR)
    run.change_plan(0)
    run.wait(7 * HOUR)  # in which the bucket would drain a unit
    run.stop_redis("as it was")
    run.call("admit", 3)
    run.change_plan(0)
    run.start_redis()
    assert used(run, "month", "token_bucket") == 3


def test_a_replaced_quota_that_is_restored_has_the_calls_that_are_under_way(run):
    begin(run, [(25, "month", "sliding_log")], [(25, "hour", "sliding_window")])
    run.begin_a_slow_call(7)
    run.end_a_slow_call(refunded=True)
    run.change_plan(0)
    run.begin_a_slow_call(1)
    run.empty_redis()
    run.change_plan(0)
    run.change_plan(0)
    run.end_a_slow_call(refunded=False)
    run.begin_a_slow_call(24)
    run.change_plan(0)
    assert used(run, "month", "sliding_log") >= 24


def test_a_replaced_quota_gives_back_a_refunded_call_that_a_restore_gave_it(run):
    hourly = (25, "hour", "fixed_window")
    begin(run, [hourly, (4, "month", "token_bucket")], [hourly, (25, "day", "sliding_log")])
    run.lose_redis_under_traffic("rolled back", "call")
    run.change_plan(0)
    run.begin_a_slow_call(1)
    run.end_a_slow_call(refunded=True)
    run.lose_redis_under_traffic("emptied", "reserve")
    run.change_plan(0)
    assert used(run, "month", "token_bucket") == 4
