"""What a process keeps has a ceiling, and what is stored has a fixed form."""

from ratelimits import limiter
from ratelimits.engine import refusals
from ratelimits.engine.counters import Counter
from ratelimits.engine.outage import debts
from ratelimits.engine.store import store
from ratelimits.logins import bans
from ratelimits.models import Ban, tokens
from ratelimits.policy.cache import directory
from ratelimits.policy.callers import Caller


def test_remembered_refusals(monkeypatch):
    monkeypatch.setattr(refusals, "MAX_SUBJECTS", 10)
    assert not any(limiter.hit(key, "0/minute") for key in range(50))
    assert 0 < len(store().refusals.known) <= 10


def test_debts_of_an_outage(monkeypatch):
    monkeypatch.setattr(debts, "MAX_DEBTS", 10)
    owed, counter = debts.Debts(), Counter(limiter.Rate.parse("5/day"))
    for subject in [*range(50), 0]:
        owed.owe(counter, str(subject), 0, 1)
    assert [units for *_, units in owed.take()] == [2] + [1] * 9


def test_known_callers(monkeypatch):
    monkeypatch.setattr(directory, "MAX_ENTRIES", 10)
    known = directory.Directory(lambda using, names: [(name, Caller("a1")) for name in names])
    for name in range(50):
        known.load("default", [name])
    assert len(known) == 10
    assert known.get(49)


def test_rows_of_lockouts(db, monkeypatch, client):
    monkeypatch.setattr(bans, "MAX_BANS", 3)
    for number in range(5):
        login = {"username": f"user-{number}", "password": "wrong"}
        for _ in range(6):
            answer = client.post("/admin/login/", login, REMOTE_ADDR=f"192.0.2.{number}")
        assert answer.status_code == 429
    bans.bans().write()
    assert Ban.objects.count() == 3


def test_a_stored_digest_is_still_a_keys():
    assert (
        tokens.digest("abc") == "508c5e8c327c14e2e1a72ba34eeb452f37458b209ed63a294d999b4c86675982"
    )
