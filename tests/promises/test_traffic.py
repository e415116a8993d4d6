"""A client keeps calling while its quota is restored, so the ledger never catches up with it."""

import os

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import Limit
from tests.promises.machine import ALGORITHMS, STARTS
from tests.promises.site import SERVED

STEP = 1 / 32  # seconds between calls
ROOMY = (100_000, "minute", "fixed_window")
QUOTAS = [name for name in ALGORITHMS if name != "leaky_bucket"]  # that one allows no second call


class Client:
    """Uses one meter without a pause, and knows how much of it must count."""

    def __init__(self, run, meter="tokens"):
        self.site, self.account, self.meter = run.machine.site, run.machine.account, meter
        self.secret, self.used, self.open = run.machine.secret, 0, []

    def calls(self):
        self.used += 2 * (self.site.call("middleware", self.account, self.secret, 2) == SERVED)

    def charges(self):
        limiter.charge(self.account, 3, meter=self.meter)
        self.used += 3

    def reserves(self):
        """Eight are open at any time."""
        self.open.append(limiter.reserve(self.account, 7, meter=self.meter))
        self.used += 7
        if len(self.open) > 8:
            self.open.pop(0).settle(2)
            self.used -= 5

    def holds(self):
        """As `reserves`, but one in three stays open for good."""
        self.reserves()
        if self.used % 3 == 0:
            self.open.pop()

    def keep_on(self, work, seconds):
        for _ in range(round(seconds / STEP)):
            getattr(self, work)()
            self.site.wait(STEP / 2)
            self.site.clock.advance(STEP / 2)  # so that no call has the very time of a repair


def emptied(client, work):
    client.site.redis.client.flushall()


def rolled_back(client, work):
    client.site.back_up_redis()
    client.keep_on(work, 1.5)
    client.site.stop_redis()
    client.site.start_redis()


def stopped_and_emptied(client, work):
    client.site.stop_redis()
    client.keep_on(work, 1.5)
    client.site.start_redis()


def frozen(client, work):
    client.site.freeze_redis()
    client.keep_on(work, 1.5)
    client.site.start_redis()


def with_faults(cases, works):
    """Each pair with one fault, in turn. `make soak` gives it all of them."""
    faults = [emptied, rolled_back, stopped_and_emptied, frozen]
    return [
        (case, work, fault)
        for row, case in enumerate(cases)
        for column, work in enumerate(works)
        for fault in (faults if "SOAK" in os.environ else [faults[(row + column) % len(faults)]])
    ]


@pytest.mark.parametrize(
    ("algorithm", "work", "fault"), with_faults(QUOTAS, ["charges", "reserves", "calls", "holds"])
)
def test_its_count_is_exact_within_seconds(run, algorithm, work, fault):
    quota, meter = (20_000, "month", algorithm), "cost" if work == "calls" else "tokens"
    run.open_an_account(STARTS[2], [([quota], quota)] * 2, "UTC", "month")
    client = Client(run, meter)
    client.keep_on(work, 2)
    fault(client, work)
    client.keep_on(work, 9)
    limit = Limit(meter, "month", algorithm)
    assert client.site.usage(client.account)[limit] == client.used
    periodic.run()
    client.keep_on(work, 1)
    assert client.site.usage(client.account)[limit] == client.used


@pytest.mark.parametrize(
    ("quota", "work", "fault"),
    with_faults([(5, "fixed_window"), (280, "fixed_window")], ["reserves", "charges"])
    + with_faults([(0, "token_bucket"), (280, "sliding_log")], ["holds"]),
)
def test_so_is_what_its_credits_have_left(run, quota, work, fault):
    amount, algorithm = quota
    run.begin((amount, "month", algorithm))
    client = Client(run)
    client.account.credits.create(meter="tokens", units=5000)
    client.keep_on(work, 2)
    fault(client, work)
    client.keep_on(work, 9)
    decision = limiter.charge(client.account, 1, meter="tokens")
    assert decision.remaining == amount + 5000 - client.used - 1
    assert [credit.remaining for credit in decision.credits] == [min(decision.remaining, 5000)]
