"""`X-RateLimit-Reset` is the moment at which the window ends, whenever it is asked."""

import pytest

from tests.support.policy import keyed_client, make_account, make_plan


@pytest.mark.parametrize(("rate", "seconds"), [("3/hour", 3600), ("3/day", 12 * 3600)])
def test_every_response_in_a_window_names_the_same_end(db, host, clock, rate, seconds):
    client = keyed_client(make_account(make_plan({"rate": rate, "algorithm": "fixed_window"})))
    ends, named = int(clock.now) + seconds, set()
    for _ in range(60):
        clock.advance(0.0373)  # a real clock has parts of a millisecond
        response = client.get("/api/lookup/")
        named.add((response.status_code, int(response["X-RateLimit-Reset"])))
    assert named == {(200, ends), (429, ends)}


def test_an_end_within_a_second_is_rounded_up(db, clock):
    client = keyed_client(make_account(make_plan({"rate": "1/hour", "algorithm": "sliding_log"})))
    noon = int(clock.now)
    clock.advance(0.002)
    assert int(client.get("/api/lookup/")["X-RateLimit-Reset"]) == noon + 3601
