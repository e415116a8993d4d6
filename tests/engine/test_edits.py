"""What was spent stays spent across an edit, and nobody is charged for more than they can have."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from ratelimits import limiter
from ratelimits.engine.budget import Budget
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.protocol import CHARGE, HIT, PEEK, RESET
from ratelimits.engine.rates import DAY, HOUR, MINUTE, Rate
from ratelimits.engine.store import store
from tests.engine.calls import plan, restore, run, spend_all, used

pytestmark = pytest.mark.usefixtures("host")
WINDOWS = ["fixed_window", "sliding_window", "sliding_log"]
ALGORITHMS = [*WINDOWS, "token_bucket"]


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def test_a_lowered_bucket_refills_at_its_new_rate(clock):
    assert spend_all(plan(Rate.parse("60/minute", burst=20))) == 20
    clock.advance(21)
    assert spend_all(plan(Rate.parse("10/minute", burst=20))) == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_month_takes_over_todays_use(algorithm, clock):
    assert spend_all(plan(Rate.parse("50/day", algorithm=algorithm))) == 50
    assert not run(plan("50/month"), HIT, 1)
    clock.advance(10 * DAY)  # the day's record is long gone
    assert not run(plan("50/month"), HIT, 1)


def test_a_month_that_is_added_counts_today(clock):
    run(plan("50/day"), HIT, 30)
    assert used(plan("50/day", "500/month")) == [30, 30]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/Los_Angeles"])
def test_a_day_takes_over_only_today(zone, clock):
    month = plan("3000/month", calendar=Calendar(zone))
    for _ in range(10):
        clock.advance(DAY)
        run(month, HIT, 100)
    clock.advance(HOUR)
    run(month, HIT, 7)
    assert used(plan("500/day", calendar=Calendar(zone))) == [107]


def test_a_steady_client_is_not_refused_by_the_shorter_limits_of_a_new_plan(clock):
    for _ in range(3 * 60):
        clock.advance(MINUTE)
        run(plan("3000/month"), HIT, 1)
    assert run(plan(Rate.parse("20/minute", burst=5), "130/hour", "200/day"), HIT, 1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_steady_client_just_under_a_new_hourly_limit_is_never_refused(algorithm, clock):
    budget = plan(Rate.parse("300/month", algorithm=algorithm))
    for minute in range(5 * 60):
        clock.advance(MINUTE)
        assert run(budget if minute < 170 else plan("62/hour"), HIT, 1), minute


@pytest.mark.parametrize("algorithm", WINDOWS)
def test_a_short_limit_takes_over_what_was_just_spent(algorithm, clock):
    assert spend_all(plan(Rate.parse("50/day", algorithm=algorithm))) == 50
    clock.advance(10 * MINUTE)
    assert not run(plan("50/hour"), HIT, 1)


def test_a_limit_keeps_its_count_on_its_way_in_and_out_of_shadow(clock):
    for shadow in (True, False, True):
        run(plan("50/month", shadow=shadow), HIT, 10)
    assert spend_all(plan("50/month")) == 20


def test_a_longer_limit_puts_no_shorter_one_in_debt(clock):
    run(plan(Rate.parse("5000/month", algorithm="sliding_window")), HIT, 5000)
    assert run(plan(Rate.parse("60/minute", burst=10)), HIT, 1).retry_after == 1


@pytest.mark.parametrize("algorithm", WINDOWS)
def test_a_moment_on_a_small_daily_quota_refunds_none_of_today(algorithm, clock):
    run(plan("100/month"), HIT, 80)
    assert not run(plan(Rate.parse("5/day", algorithm=algorithm)), HIT, 1)
    assert spend_all(plan(Rate.parse("100/day", algorithm=algorithm))) == 20


@pytest.mark.parametrize("longer", ALGORITHMS)
@pytest.mark.parametrize("period", ["hour", "day"])
@pytest.mark.parametrize("raised", [{"amount": 100}, {"burst": 100}], ids=str)
def test_a_moment_on_a_small_bucket_refunds_nothing(longer, period, raised, clock):
    small = Rate.parse(f"5/{period}", algorithm="token_bucket")
    run(plan(Rate.parse("100/month", algorithm=longer)), HIT, 80)
    assert not run(plan(small), HIT, 1)
    assert spend_all(plan(replace(small, **raised))) == 20


def test_a_raised_leaky_bucket_takes_the_rest(clock):
    run(plan("100/month"), HIT, 80)
    assert not run(plan(Rate.parse("5/day", algorithm="leaky_bucket")), HIT, 1)
    assert used(plan(Rate.parse("100/day", algorithm="leaky_bucket"))) == [80]


@pytest.mark.parametrize("longer", ["month", "year"])
@pytest.mark.parametrize("algorithm", WINDOWS)
def test_a_week_takes_over_its_own_days(longer, algorithm, clock):
    for day, cost in ((11, 600), (17, 400), (20, 4)):  # a Tuesday, a Monday and a Thursday
        clock.set(at(f"2031-03-{day} 12:00"))
        run(plan(Rate.parse(f"2000/{longer}", algorithm="fixed_window")), HIT, cost)
    assert used(plan(Rate.parse("500/week", algorithm=algorithm))) == [404]


@pytest.mark.parametrize("old", ["fixed_window", "sliding_log", "token_bucket"])
@pytest.mark.parametrize(("period", "step"), [("hour", 2 * MINUTE), ("day", HOUR), ("month", DAY)])
def test_a_sliding_window_frees_each_charge_a_period_after_it(old, period, step, clock):
    clock.set(at("2031-02-01"))
    before, after = (Rate.parse(f"1000/{period}", None, name) for name in (old, "sliding_window"))
    run(plan(before), HIT, 900)
    for _ in range(10):
        clock.advance(step)
        run(plan(before), HIT, 1)
    assert run(plan(after), HIT, 1)
    clock.set(at("2031-02-01") + after.period + 2.5 * step)
    assert used(plan(after)) == [9]


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log", "token_bucket"])
def test_a_charge_just_before_midnight_stays_in_its_day(algorithm, clock):
    for moment, cost in (("15 13:00", 900), ("15 23:59:59.995", 1), ("16 09:00", 1)):
        clock.set(at(f"2031-01-{moment}"))
        run(plan(Rate.parse("3000/month", algorithm=algorithm)), HIT, cost)
    assert used(plan("500/day")) == [1]


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log", "token_bucket"])
@pytest.mark.parametrize(
    ("old", "new", "pause"),
    [("month", "hour", 3 * HOUR), ("month", "minute", 3 * HOUR), ("day", "minute", 5 * MINUTE)],
)
def test_a_short_limit_takes_over_the_latest_calls(algorithm, old, new, pause, clock):
    longer = plan(Rate.parse(f"300/{old}", algorithm=algorithm))
    run(longer, HIT, 10)
    clock.advance(pause)
    run(longer, HIT, 100)
    clock.advance(5)
    assert used(plan(f"200/{new}")) == [100]


def test_a_restored_bucket_dates_no_charge_twice(clock):
    month, first = plan(Rate.parse("120/month", algorithm="token_bucket")), clock.now * 1000
    clock.advance(9 * DAY)
    posted = clock.now * 1000
    run(month, HIT, 10)
    clock.advance(5)
    run(month, HIT, 1)
    restore(month, (first, 100), (posted, 10), (posted, 100 - 36 + 10))
    assert used(plan("50/day"))[0] in (10, 11)  # SQL has yet to hear of the last


def test_a_bucket_drains_a_fixed_windows_charges_from_when_they_were_made(clock):
    clock.set(at("2031-02-01"))
    run(plan("240/day"), HIT, 200)
    clock.advance(15 * HOUR)
    run(plan("240/day"), HIT, 1)
    assert used(plan(Rate.parse("240/day", algorithm="token_bucket"))) == [200 - 150 + 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("period", ["hour", "day", "month"])
def test_dates_do_not_grow_with_the_calls(algorithm, period, clock):
    rate = Rate.parse(f"600/{period}", algorithm=algorithm)
    budget = plan(rate)
    for _ in range(4 * 200):
        run(budget, CHARGE, 4)  # which keeps a bucket from emptying
        clock.advance(rate.period / 200)
    assert len(store().command("GET", *budget.keys(store().prefix, ("k",))[:1])) < 1100


@pytest.mark.parametrize("algorithm", WINDOWS)
def test_going_back_finds_what_was_spent_meanwhile(algorithm, clock):
    month = plan(Rate.parse("100/month", algorithm=algorithm))
    run(month, HIT, 40)
    for _ in range(3):
        clock.advance(3 * DAY)
        paid = run(plan("50/day"), HIT, 15)
        run(plan("50/day").costs, CHARGE, 5, -1, paid.at)
    assert spend_all(month) == 30


def test_a_sliding_log_that_comes_back_knows_what_the_calendar_forgot(clock):
    log = plan(Rate.parse("100/day", algorithm="sliding_log"))
    for budget in (log, plan("100/day")):
        run(budget, HIT, 10)
    clock.advance(13 * HOUR)
    run(plan("100/day"), HIT, 5)
    assert used(log) == [25]


def test_workers_that_see_an_edit_at_different_times_count_each_call_once(clock):
    old, new = plan("20/hour", "50/day"), plan("20/hour", "100/month")
    for budget in [old, new] * 5:
        assert run(budget, HIT, 1)
        clock.advance(0.2)
    assert used(old) == used(new) == [10, 10]


def test_a_limit_that_is_removed_and_put_back_has_missed_nothing(clock):
    both = plan("50/day", "100/month")
    for budget in (both, plan("50/day"), both):
        run(budget, HIT, 10)
    assert used(both) == [30, 30]


def test_a_charge_to_one_counter_goes_to_no_other(clock):
    both = plan("50/day", "100/month")
    run(both, HIT, 10)
    for counter in both.counters:
        run(Budget.alone(counter), CHARGE, 5)
    assert used(both) == [15, 15]


def test_a_peek_at_another_plan_changes_nothing(clock):
    run(plan("50/day"), HIT, 10)
    assert used(plan("50/month")) == [10]
    run(Budget.alone(plan("50/day").counters[0]), RESET)
    assert used(plan("50/month")) == [0]


@pytest.mark.parametrize("called_since_the_edit", [True, False])
def test_a_reset_is_not_undone_by_a_replaced_limit(called_since_the_edit, clock):
    new = plan("20/hour", "50/day")
    run(plan("100/month"), HIT, 10)
    if called_since_the_edit:
        run(new, HIT, 1)
    for counter in new.counters:
        run(Budget.alone(counter), RESET)
    assert used(new) == [0, 0]


def test_a_restored_quota_does_not_fill_the_shorter_limits(clock):
    budget = plan("20/hour", "50/day")
    restore(Budget.alone(budget.counters[1]), (1, 40), ends=at("2031-01-16") * 1000)
    assert used(budget) == [0, 40]


def test_other_meters_and_limits_set_in_code_are_left_alone(clock):
    run(plan("50/day", meter="requests"), HIT, 1)
    assert used(plan("50/month")) == [0]
    assert limiter.hit("sms", "1/day")
    assert limiter.hit("sms", "1/month")


@pytest.mark.parametrize("calls_before_the_turn", [True, False])
def test_a_new_billing_day_gives_a_short_month_its_share(calls_before_the_turn, clock):
    assert spend_all(plan("310/month")) == 310
    moved = plan("310/month", calendar=Calendar("UTC", 20))
    if calls_before_the_turn:
        clock.set(at("2031-01-25"))
        assert spend_all(moved) == 0
    clock.set(at("2031-02-10"))
    ((counter, spent, reset),) = run(moved, PEEK).readings
    assert (counter.rate.amount, spent, reset) == (190, 0, 10 * DAY)  # 19 days of 31
    assert spend_all(moved) == 190
    clock.set(at("2031-02-20"))
    assert spend_all(moved) == 310


def test_a_new_time_zone_gives_a_short_day_its_share(clock):
    assert spend_all(plan("48/day")) == 48
    clock.set(at("2031-01-16 01:00"))
    assert spend_all(plan("48/day", calendar=Calendar("America/New_York"))) == 10  # five hours


@pytest.mark.parametrize(("period", "shortest", "longest"), [("day", 23, 25), ("month", 671, 745)])
def test_no_run_of_calendars_gives_more_or_less_than_the_rate(period, shortest, longest, clock):
    """`shortest` and `longest` are a window's hours. The client takes all that it can."""
    zones = ["UTC", "Pacific/Kiritimati", "Pacific/Pago_Pago", "Asia/Kathmandu", "Europe/Paris"]
    for seed in range(3):
        rng, budget, began = random.Random(seed), plan(f"100000/{period}"), clock.now
        ledger, ends = [], 0
        while clock.now < began + 12 * longest * HOUR:
            reset = run(budget, PEEK, subject=str(seed)).reset_after
            ledger.append(spend_all(budget, str(seed)))
            ends = clock.now + reset
            assert sum(ledger[1:]) <= 100_000 * (ends - began) / (shortest * HOUR)
            clock.advance(min(rng.randrange(1, shortest * HOUR // 3), reset))
            if rng.random() < 0.5:
                calendar = Calendar(rng.choice(zones), rng.randint(1, 31))
                budget = plan(f"100000/{period}", calendar=calendar)
        assert sum(ledger) >= 100_000 * (ends - began) / (longest * HOUR) - len(ledger)


def window(rate, now):
    """The earliest time of a charge that the limit counts now, and when it stops counting `now`."""
    if rate.algorithm != "fixed_window":
        return now - rate.period + 1, now + rate.period
    starts = now - now % rate.period
    return (Calendar().edges(rate, now) or (starts, starts + rate.period))[:2]


def blur(old):
    """How far a limit may be out about the time of a charge that another takes over."""
    return old.period / 60


def takes_the_earliest(old, new):
    return new.period < min(old.period, DAY)


def test_random_edits_of_period_and_algorithm_against_a_ledger(clock):
    """`counted` is, for each limit, the charges that it must know of while they are in its window.

    A new limit must know those that the one before it was counting, and one that comes back before
    its window has ended must know all since it left.
    """
    periods, began = ["minute", "hour", "day", "month"], int(clock.now)
    for seed in range(40):
        rng, now, subject = random.Random(seed), began, str(seed)
        rates = [
            Rate.parse(f"9999/{rng.choice(periods)}", None, rng.choice(WINDOWS)) for _ in "abc"
        ]
        ledger, counted, returns_by, past, rate = [], {}, {}, [], None
        for _ in range(5):
            old, rate = rate, rng.choice(rates)
            if old and old != rate:
                past.append(old)
                returns_by[old] = window(old, ledger[-1][0])[1]
                if now >= returns_by.get(rate, 0):
                    early = blur(old) * takes_the_earliest(old, rate)
                    starts = window(old, now)[0]
                    counted[rate] = [(t - early, n) for t, n in counted[old] if t >= starts]
            for _ in range(6):
                clock.set(now)
                ledger.append((now, rng.randint(1, 20)))
                assert run(plan(rate), HIT, ledger[-1][1], subject=subject)
                counted.setdefault(rate, [])
                for charges in counted.values():
                    charges.append(ledger[-1])
                now += rng.choice([0, 1, rng.randrange(rng.choice(rates).period // 3)])
                clock.set(now)
                starts = window(rate, now)[0]
                slack = rate.period / 60 + sum(
                    max(
                        blur(one) * (not takes_the_earliest(one, later))
                        for later in [*past[i + 1 :], rate]
                    )
                    for i, one in enumerate(past)
                )
                least = sum(units for time, units in counted[rate] if time >= starts)
                most = sum(units for time, units in ledger if time >= starts - slack)
                assert least <= used(plan(rate), subject)[0] <= most, seed
