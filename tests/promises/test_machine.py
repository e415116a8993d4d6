"""The state machine, and proof that it notices a broken product."""

from unittest.mock import AsyncMock

import pytest
from hypothesis.stateful import run_state_machine_as_test

from ratelimits.core import decide
from ratelimits.core.access import Ruling
from ratelimits.engine.decision import Refunded
from ratelimits.limiter import Reservation
from ratelimits.reporting.usage import meters
from ratelimits.reporting.usage.recovery import restore
from tests.promises.machine import STARTS, Promises
from tests.promises.soak import SOAK, runs


def test_promises_1_to_4_hold_in_any_order_of_events(redis):
    options = runs(SOAK or 20, stateful_step_count=50, report_multiple_bugs=False)
    run_state_machine_as_test(lambda: Promises(redis), settings=options)


@pytest.mark.parametrize(
    ("promise", "owner", "name", "broken"),
    [
        (1, restore, "repair", lambda *stored_until: 0),
        (2, Reservation, "_give_back", AsyncMock(return_value=Refunded(STARTS[0] * 1000))),
        (3, meters.Totals, "add", lambda totals, charge: None),
        (4, decide, "screen", lambda *call: Ruling.LIMITED),
    ],
    ids=["nothing is restored", "estimates stay", "history drops charges", "no door is checked"],
)
def test_it_notices_a_product_that_is_broken(redis, monkeypatch, promise, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    machine, rate = Promises(redis), (10, "day", "fixed_window")
    machine.open_an_account(STARTS[0], [([rate], rate)] * 2, "UTC", "month")
    with machine.site, pytest.raises(AssertionError, match=f"Promise {promise}"):
        machine.reserve(7)
        machine.settle(2, retried=False)
        machine.each_limit_shows_what_was_spent()
        machine.empty_redis()
        machine.each_limit_shows_what_was_spent()
        machine.set_access("block")
        machine.call("throttle", 1)
        machine.periodic_run(1)
