"""What the first release stored opens whole. record.py tells the story behind these numbers."""

import json
import os
import secrets
import subprocess
import sys

import psycopg
import pytest

from tests.conftest import NO_REDIS
from tests.support.servers import REDIS_SERVER, RedisServer
from tests.support.site import Site
from tests.upgrade.record import ALGORITHMS
from tests.upgrade.reopen import FIXTURES, ROWS

pytestmark = pytest.mark.database  # so that it runs on PostgreSQL too


def database_settings():
    """An empty database on the run's PostgreSQL, if it has one."""
    if not (port := os.environ.get("TEST_POSTGRES_PORT")):
        return ""
    name = f"upgrade_{secrets.token_hex(4)}"
    with psycopg.connect(host="127.0.0.1", port=port, user="postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    return f"from tests.site.settings import DATABASES\nDATABASES['default']['NAME'] = {name!r}\n"


def reopened(folder, *steps):
    if not REDIS_SERVER:
        pytest.skip(NO_REDIS)
    with RedisServer() as redis:
        for line in (FIXTURES / "redis.jsonl").read_text().splitlines():
            name, *arguments = json.loads(line)
            redis.client.execute_command(name, *(str(a).encode("latin-1") for a in arguments))
        settings = "RATELIMITS = {'TIMEOUT': 5}\n" + database_settings()
        site = Site(folder, redis.url, settings, migrated=False)
        command = [sys.executable, "-m", "tests.upgrade.reopen", *steps]
        done = subprocess.run(command, env=site.env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    steps = ("rows", "history", "counts", "access", "logins", "tickets")
    return reopened(tmp_path_factory.mktemp("site"), *steps)


def test_a_new_period_takes_over_a_count_that_no_call_has_opened(tmp_path):
    before, after = reopened(tmp_path, "history", "edited")["edited"]
    assert after == before != [0]


def test_every_row_keeps_its_values(found):
    assert [row for row in ROWS if row not in found["rows"]] == []


def test_waiting_tallies_join_the_history_once(found):
    assert found["history"] == {
        "meters": {"requests": 5 + 4, "cost": 9 + 4},
        "acme": {"calls": 5 + 4, "units": 9 + 4},
        "refusals": 1 + 2 + 1,  # the last is the login that was locked out
        "allowed": 9 + 3 + 4 * len(ALGORITHMS) + 8,  # the last are tries at the login page
    }


def test_what_was_spent_stays_spent(found):
    assert found["counts"] == {
        "quota": 200 - 13 - 1,
        "plans": {name: [200] * 6 + [429] for name in ALGORITHMS},
        "code": dict.fromkeys(ALGORITHMS, 6),
        "paced": 0,
    }


def test_keys_rules_and_bans_let_in_the_same_callers(found):
    working = ["issued", "rotated", "successor", "imported", "imported and used"]
    assert found["access"] == {
        "keys": dict.fromkeys(working, 200) | {"revoked": 401},
        "user": {"user": 1},
        "scoped": [200, 403],
        "addresses": [429, 200, 403, 403],  # spent, new, blocked and banned
    }


def test_a_lockout_and_failed_logins_still_count(found):
    assert found["logins"] == {"ann": 429, "bob": [200, 200, 429]}


def test_tickets_that_tasks_hold_are_honoured(found):
    assert found["tickets"] == {"tokens": [600, 850, 850, 825], "slot": [False, True]}
