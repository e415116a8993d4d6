"""Redis runs the script on Lua 5.1, and the process on 5.4. They must give the same answers."""

import random

from ratelimits.engine.backends.local import Local
from ratelimits.engine.budget import Budget
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import Counter, Credit, identify
from ratelimits.engine.protocol import CHARGE, HIT, HOLD, LEASE, PEEK, RESET, RESTORE, Call, Restore
from ratelimits.engine.rates import Algorithm, Rate
from ratelimits.engine.scripts import SCRIPT

SEEDS = 25
AMOUNTS = [0, 1, 7, 100, 10**12]


def random_counter(rng, now):
    algorithm, amount = rng.choice(list(Algorithm)), rng.choice(AMOUNTS)
    if algorithm is Algorithm.CONCURRENCY:
        return Counter(Rate.parse(f"{amount} concurrent"))
    period = rng.choice(["7s", "minute", "hour", "day", "week", "month", "year"])
    credits = (Credit(1, 50), Credit(2, 10**12, now + 4000))
    return Counter(
        Rate.parse(f"{amount}/{period}", algorithm=algorithm),
        group=rng.choice(["", "", ":e1"]),
        meter=rng.choice(["cost", "cost", "requests", "tokens"]),
        shadow=rng.random() < 0.1,
        max_delay=rng.choice([0, 30]),
        calendar=Calendar(rng.choice(["UTC", "Asia/Kathmandu"]), rng.choice([1, 31])),
        overage=rng.choice([0, 0, 0, 5, None]),
        credits=credits if rng.random() < 0.1 else (),
        carries=rng.random() < 0.9,
    )


def test_any_calls_to_any_budgets(redis_server, clock):
    script, began, verdicts = redis_server.client.register_script(SCRIPT), clock.now, set()
    for seed in range(SEEDS):
        rng, local, times = random.Random(seed), Local(lambda: began), [0]
        now = began
        budgets = [
            Budget(identify(random_counter(rng, now) for _ in range(rng.randint(1, 4))))
            for _ in range(3)
        ]
        budgets += [Budget.alone(budgets[0].counters[0])]
        for _ in range(60):
            now += rng.choice([0, 0.001, 1, 61, 1000, 50_000, 2_000_000])
            budget, cost = rng.choice(budgets), rng.choice([1, 1, *AMOUNTS])
            mode = rng.choice([HIT, HIT, HIT, HOLD, LEASE, PEEK, CHARGE, CHARGE, RESTORE, RESET])
            since = rng.choice([*times[-5:], now * 1000 + 5000]) if mode >= CHARGE else 0
            repeats = {CHARGE: rng.choice([-1, 1]), LEASE: 20}.get(mode, 1)
            call = Call(mode, cost, repeats, since, rng.randint(1, 3)).pack(now)
            if mode == RESTORE:
                charges = sorted((time, cost) for time in times[-3:])
                share, afresh = rng.choice([0, 0.4]), rng.random() < 0.3
                call = Restore(charges, int(since), share, afresh).pack(now)
            keys, spec = budget.keys("", (str(seed),)), budget.spec(now)
            there = budget.read(script(keys, [spec, call]), mode)
            assert budget.read(local.script(SCRIPT, keys, spec, call), mode) == there, seed
            assert all(reading.used >= 0 for reading in [*there.readings, *there.credits])
            times.append(there.at)
            verdicts.add(there.allowed)
    assert verdicts == {True, False}
    assert all(redis_server.client.pttl(key) > 0 for key in redis_server.client.scan_iter())
