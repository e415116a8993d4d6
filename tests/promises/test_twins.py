"""Two accounts do the same work on the same plans, but one takes its time over it."""

from hypothesis import given
from hypothesis import strategies as st

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.machine import STARTS
from tests.promises.site import Site, SlowCall
from tests.promises.soak import SOAK, runs
from tests.support.policy import make_account, make_plan

STEPS = ["call", "slow call", "slow call", "refunded call", "reserve", "end", "move", "move", "run"]

quotas = st.fixed_dictionaries(
    {
        "rate": st.sampled_from([f"{n}/{p}" for n in (5, 10, 20, 40) for p in ("day", "month")]),
        "algorithm": st.sampled_from(["fixed_window", "sliding_window", "sliding_log"]),
        "overage": st.none(),
    }
)


def begin(step, account, units):
    """Returns what ends it, and the units that it comes to."""
    if step == "reserve":
        ticket = limiter.reserve(account, units + 2).ticket
        return lambda: limiter.settle(ticket, units), units
    call, refunded = SlowCall(account, units), step == "refunded call"
    return lambda: call.end(refunded), 0 if refunded else units


@given(
    limits=st.lists(quotas, min_size=3, max_size=3),
    steps=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 8)), min_size=8, max_size=14),
)
@runs(SOAK // 5 or 10)
def test_slow_work_is_billed_the_same_overage_as_instant_work(redis, limits, steps):
    with Site(redis, STARTS[2]) as site:
        plans = [make_plan(limit, slug=f"plan-{n}") for n, limit in enumerate(limits)]
        twins = slow, quick = [make_account(plans[0], slug=slug) for slug in ("slow", "quick")]
        under_way = []
        for step, units in steps:
            site.wait(2)
            if step == "call":
                assert all(limiter.admit(account, cost=units) for account in twins)
            elif step == "move":
                for account in twins:
                    account.change_plan(plans[units % 3])
            elif step == "run":
                periodic.run()
            elif step != "end":
                end, final = begin(step, slow, units)
                under_way.append(end)
                assert limiter.admit(quick, cost=final)
            elif under_way:
                under_way.pop(units % len(under_way))()
        site.wait(2)
        for end in under_way:
            end()
        site.run_for(periodic.INTERVAL)
        seen, expected = (account.statement().lines["cost"] for account in twins)
        assert (seen.used, seen.overage) == (expected.used, expected.overage)
