"""A quota includes its amount in every period, however much overage is served beside it."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import HOUR
from tests.support.policy import make_account, make_plan


@pytest.mark.parametrize(
    ("algorithm", "included"),
    [
        ("sliding_window", 3 * 4),
        ("sliding_log", 3 * 4),
        ("token_bucket", 4 + 11),  # a full bucket, and what drains in the 69 hours between calls
    ],
)
def test_a_client_at_twice_its_quota_is_billed_for_the_rest_alone(site, algorithm, included):
    account = make_account(make_plan({"rate": "4/day", "algorithm": algorithm, "overage": None}))
    for call in range(3 * 8):
        assert limiter.admit(account)
        site.wait(3 * HOUR)
        if call % 6 == 5:
            periodic.run()
    line = account.statement().lines["cost"]
    assert (line.used, line.included) == (24, included)
