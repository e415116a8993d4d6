import pytest

from tests.support.policy import make_account, make_plan


@pytest.fixture
def acme(db):
    return make_account(make_plan("3/minute", "100/day"))
