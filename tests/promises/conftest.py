import pytest

from ratelimits.engine.scripts import SCRIPT
from tests.promises.machine import STARTS, Promises
from tests.promises.site import GATEWAY_SECRET, Site


@pytest.fixture
def redis(transactional_db, own_redis, configure, settings):
    """The Redis for a `Site`."""
    settings.ROOT_URLCONF = "tests.promises.site"
    configure(GATEWAY_SECRET=GATEWAY_SECRET, TIMEOUT=5)
    return own_redis


@pytest.fixture
def site(redis):
    with Site(redis, STARTS[2]) as site:
        yield site


class Checked:
    """Takes the machine's steps, and compares the site with the ledger after each."""

    def __init__(self, machine):
        self.machine = machine

    def __getattr__(self, name):
        def step(*args, **kwargs):
            getattr(self.machine, name)(*args, **kwargs)
            if self.machine.site.sql_up and self.machine.site.redis_up:
                self.machine.each_limit_shows_what_was_spent()

        return step

    def begin(self, tokens, other=None, zone="UTC", sold_by="month"):
        """On a plan with this limit on tokens. `change_plan` moves to one with the other."""
        roomy = [(120, "minute", "fixed_window")]
        self.open_an_account(STARTS[2], [(roomy, tokens), (roomy, other or tokens)], zone, sold_by)


@pytest.fixture
def run(redis):
    redis.client.script_load(SCRIPT)  # so that a call which times out does run
    machine = Promises(redis)
    yield Checked(machine)
    machine.site.close()
