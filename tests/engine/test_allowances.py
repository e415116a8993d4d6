"""Overage, prepaid credits and labels."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, Credit, identify
from ratelimits.engine.leases import can_lease
from ratelimits.engine.protocol import CHARGE, HIT, PEEK, RESET
from ratelimits.engine.rates import DAY, Rate
from ratelimits.engine.store import store
from tests.engine.calls import plan, restore, run, spend_all, used


def paid(decision):
    assert decision
    return decision.from_credits, decision.overage


def spent(budget):
    return {one.counter.credit.id: one.used for one in run(budget, PEEK).credits}


@pytest.mark.parametrize(
    "algorithm", ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]
)
def test_the_quota_then_credits_then_overage(algorithm, host, clock):
    budget = plan(Rate.parse("10/day", algorithm=algorithm), overage=4, credits=(Credit(1, 5),))
    calls = [run(budget, HIT, cost) for cost in (8, 4, 5, 2)]
    assert [paid(call) for call in calls] == [(0, 0), (2, 0), (3, 2), (0, 2)]
    assert [call.remaining for call in calls] == [7, 3, 0, 0]
    assert [bool(call.overage_by_meter()) for call in calls] == [False, False, True, True]
    assert calls[-1].splits[0].total_overage == 4
    refused = run(budget, HIT, 1)
    assert (refused.allowed, refused.overage, used(budget)) == (False, 0, [14])
    clock.advance(refused.retry_after)
    assert run(budget, HIT, 1)


def test_overage_with_no_cap(host, clock):
    budget = plan("10/month", overage=None)
    assert [paid(run(budget, HIT, 10**12)) for _ in "ab"] == [(0, 10**12 - 10), (0, 10**12)]


def test_a_call_that_another_limit_refuses_spends_no_credit(host, clock):
    quota = Counter(Rate.parse("0/month"), credits=(Credit(1, 50),))
    budget = Budget(identify([quota, Counter(Rate.parse("10/minute"))]))
    assert [run(budget, HIT, 8).allowed for _ in "ab"] == [True, False]
    assert spent(budget) == {1: 8}


def test_the_soonest_to_expire_goes_first_and_the_rest_carries_over(host, clock):
    credits = (
        Credit(1, 10),
        Credit(2, 10, clock.now + 9 * DAY),
        Credit(3, 10, clock.now + 2 * DAY),
    )
    budget = plan("5/day", credits=credits)
    run(budget, HIT, 5 + 14)
    assert spent(budget) == {3: 10, 2: 4, 1: 0}
    clock.advance(90 * DAY)
    assert spend_all(budget) == 5 + 10
    clock.advance(90 * DAY)
    assert spend_all(budget) == 5


def test_credits_outlast_a_change_of_plan_and_a_reset(host, clock):
    credits = (Credit(1, 10),)
    run(plan("5/day", credits=credits), HIT, 9)
    month = plan("20/month", credits=credits)
    assert (used(month), spent(month)) == ([5], {1: 4})
    run(Budget.alone(month.counters[0]), RESET)
    assert (used(month), spent(month)) == ([0], {1: 4})


def test_a_credit_lets_in_a_client_who_is_in_debt(host, clock):
    run(plan("10/month", meter="tokens").metered("tokens"), CHARGE, 500)
    assert not run(plan("10/month", meter="tokens"), HIT, 1)
    topped_up = plan("10/month", meter="tokens", credits=(Credit(1, 100),))
    assert run(topped_up, HIT, 1).remaining == 100
    assert paid(run(topped_up.metered("tokens"), CHARGE, 130)) == (100, 30)
    assert not run(topped_up, HIT, 1)


def test_a_refund_returns_no_credit_that_an_earlier_window_spent(host, clock):
    budget = plan("10/day", credits=(Credit(1, 100),))
    run(budget, HIT, 60)
    clock.advance(DAY)
    call = run(budget, HIT, 8)
    assert paid(run(budget, CHARGE, 8, -1, call.at)) == (0, 0)
    assert (used(budget), spent(budget)) == ([0], {1: 50})


@pytest.mark.parametrize("today", [0, 3, 12])
def test_a_refund_after_midnight_returns_yesterdays_credit(today, host, clock):
    budget = plan("10/day", credits=(Credit(1, 100),))
    call = run(budget, HIT, 60)
    clock.advance(DAY)
    run(budget, HIT, today)
    assert paid(run(budget, CHARGE, 55, -1, call.at)) == (-50, 0)
    assert (used(budget), spent(budget)) == ([min(today, 10)], {1: max(today - 10, 0)})


def test_every_unit_is_paid_for_once_in_random_traffic(host, clock):
    """With refunds netted out, a day's units fill the quota, then the credits, then overage."""
    for seed in range(8):
        rng, subject = random.Random(seed), str(seed)
        credits, cap = (Credit(1, rng.randint(1, 300)), Credit(2, 100)), rng.choice([0, 30, None])
        budget, prepaid = plan("50/day", overage=cap, credits=credits), credits[0].units + 100
        for _ in range(5):
            clock.advance(DAY)
            ledger, said = [], []
            for _ in range(25):
                clock.advance(rng.choice([0, 1]))
                cost, total = rng.randint(1, 20), sum(units for _, units in ledger)
                if ledger and rng.random() < 0.25:
                    when, units = ledger.pop(rng.randrange(len(ledger)))
                    decision = run(budget, CHARGE, units, -1, when, subject)
                else:
                    mode = rng.choice([HIT, HIT, HIT, CHARGE])
                    decision = run(budget, mode, cost, subject=subject)
                    fits = cap is None or total + cost <= 50 + prepaid + cap
                    assert decision.allowed == (fits or mode == CHARGE)
                    ledger += [(decision.at, cost)] if decision else []
                said.append((decision.from_credits, decision.overage))
                past = max(sum(units for _, units in ledger) - 50, 0)
                owed = [min(past, prepaid), max(past - prepaid, 0)]
                assert list(map(sum, zip(*said, strict=True))) == owed, seed
            prepaid -= owed[0]


def test_parallel_calls_never_overspend_and_take_one_round_trip_each(redis_server, clock):
    budget = plan("10/month", credits=(Credit(1, 15), Credit(2, 15)))
    run(budget, PEEK)
    before = redis_server.calls()
    with ThreadPoolExecutor(8) as pool:
        calls = list(pool.map(lambda _: run(budget, HIT, 2), range(50)))
    assert (sum(map(bool, calls)), sum(call.from_credits for call in calls)) == (20, 30)
    assert redis_server.calls() - before == 50


def test_a_credit_is_restored_as_a_quota_is(host, clock):
    budget = plan("10/month", credits=(Credit(1, 50, clock.now + DAY),))
    (credit,) = budget.counters[0].credit_counters
    copy = Budget.alone(Counter.load(json.loads(json.dumps(credit.dump()))))
    for known in (30, 30, 20):
        assert restore(copy, (0, known)).readings[0].used == 30
    assert spend_all(budget) == 10 + 20


def test_a_ticket_keeps_everything_about_a_counter():
    fields = {"label": "large", "overage": None, "gates": False, "credits": (Credit(1, 5, 9.5),)}
    counter = plan("5/day", "50/month", meter="tokens", **fields).counters[1]
    assert Counter.load(json.loads(json.dumps(counter.dump()))) == counter


def test_a_label_has_a_count_of_its_own_and_stops_only_its_own_calls(host, clock):
    limits = (("100/day", ""), ("10/day", "large"), ("10/day", "small"))
    budget = Budget(
        identify(Counter(Rate.parse(r), meter="tokens", label=x, carries=True) for r, x in limits)
    )
    for label, units in (("large", 10), ("small", 3), ("other", 5), ("", 1)):
        run(budget.metered("tokens", label), CHARGE, units)
    assert used(budget) == [19, 10, 3]
    assert run(budget, HIT, 1)
    assert not run(budget.metered("tokens", "large"), HIT, 1)
    assert run(budget.metered("tokens", "small"), HIT, 1)


def test_a_meter_that_does_not_gate_is_still_charged(host, clock):
    budget = plan("10/day", meter="tokens", gates=False)
    run(budget.metered("tokens"), CHARGE, 50)
    assert (run(budget, HIT, 1).allowed, used(budget)) == (True, [50])


def test_the_last_included_unit_is_not_remembered_as_a_refusal(host, clock):
    budget = plan("1/day", overage=None)
    assert io.run(store().hit(False, budget, ("k",), 1)).remaining == 0
    assert store().refusals.standing(budget, ("k",), 1) is None


def test_credits_and_overage_are_never_leased():
    assert can_lease(plan("5/day"))
    assert not can_lease(plan("5/day", overage=None))
    assert not can_lease(plan("5/day", credits=(Credit(1, 5),)))


@pytest.mark.parametrize(
    ("before", "served"),
    [(40, (15, 20, 10)), (120, (0, 15, 10)), (180, (0, 0, 10)), (200, (0, 0, 5)), (220, (0, 0, 0))],
)
def test_an_outage_serves_a_share_of_what_was_left_of_each(before, served, own_redis, clock, db):
    budget = plan("100/month", overage=40, credits=(Credit(1, 80),))
    assert run(budget, HIT, before)
    own_redis.kill()
    store().shares.processes = 4
    calls = [call for _ in range(60) if (call := run(budget, HIT, 1))]
    assert all(call.degraded for call in calls)
    from_credits, overage = sum(c.from_credits for c in calls), sum(c.overage for c in calls)
    assert (len(calls) - from_credits - overage, from_credits, overage) == served


@pytest.mark.parametrize("pause", [0, 1])
@pytest.mark.parametrize(
    ("amount", "expires_in", "after"),
    [(0, DAY, {1: 5, 2: 1}), (3, None, {1: 5, 2: 0})],
    ids=["a newer credit that expires sooner", "a raised amount"],
)
def test_a_refund_goes_to_what_paid_and_not_to_a_credit_that_was_spent_before(
    host, clock, pause, amount, expires_in, after
):
    run(plan("0/month", credits=(Credit(1, 5),)), HIT, 5)
    clock.advance(pause)
    newer = Credit(2, 9, expires_in and clock.now + expires_in)
    budget = plan(f"{amount}/month", credits=(Credit(1, 5), newer))
    run(budget, CHARGE, 3, -1, run(budget, HIT, 4).at)
    assert (spent(budget), used(budget)) == (after, [min(amount, 1)])


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    "algorithm", ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]
)
def test_refunds_in_any_order_leave_the_quota_and_then_credits_with_what_was_used(
    host, clock, algorithm, newest_first
):
    budget, times = plan(Rate.parse("10/month", algorithm=algorithm), credits=(Credit(1, 50),)), []
    for _ in range(4):
        times.append(run(budget, HIT, 10).at)
        clock.advance(1)
    for at in sorted(times, reverse=newest_first):
        run(budget, CHARGE, 9, -1, at)
    assert (used(budget), spent(budget)) == ([4], {1: 0})


def test_a_refund_finds_its_units_after_others_have_taken_its_slice(host, clock):
    budget = plan(Rate.parse("20/day", algorithm="sliding_window"), credits=(Credit(1, 40),))

    def reserve(units):
        clock.advance(1)
        return run(budget, HIT, units).at

    first, second = reserve(15), reserve(15)
    run(budget, CHARGE, 12, -1, first)
    third = reserve(3)
    run(budget, CHARGE, 14, -1, second)
    fourth = reserve(8)
    run(budget, CHARGE, 3, -1, third)
    run(budget, CHARGE, 8, -1, fourth)
    assert (used(budget), spent(budget)) == ([4], {1: 0})
