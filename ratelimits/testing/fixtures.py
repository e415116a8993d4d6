"""For pytest-django: `pytest_plugins = ["ratelimits.testing.fixtures"]` in the root conftest.py."""

from collections.abc import Callable, Iterator

import pytest

from ratelimits import testing


@pytest.fixture(scope="session", autouse=True)
def _limits_in_process() -> Iterator[None]:
    """Fixtures that outlive a test must not reach Redis either."""
    with testing.fresh_limits():
        yield


@pytest.fixture(autouse=True)
def fresh_limits() -> Iterator[None]:
    """Each test counts from zero in its own process, and reads the policy anew."""
    with testing.fresh_limits():
        yield


@pytest.fixture
def limits_clock() -> Iterator[testing.Clock]:
    """A clock that stands still until `limits_clock.advance(seconds)`."""
    with testing.manual_clock() as clock:
        yield clock


@pytest.fixture
def make_customer(db: None) -> Callable[..., testing.Customer]:
    """`make_customer("5/minute")` or `make_customer(plan="pro")`: an account with a key."""
    return testing.make_customer
