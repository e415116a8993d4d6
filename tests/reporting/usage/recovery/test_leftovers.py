"""Who may take up the usage that a process left on disk, and what bounds it."""

import os
import stat
import time
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection

from ratelimits import limiter, runtime, scheduler
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.recovery import disk, keeper, leftovers
from tests.reporting.usage.traffic import tally, total
from tests.support.policy import make_account, make_plan

DAY = 86_400


@pytest.fixture(autouse=True)
def folder(transactional_db, background, monkeypatch, tmp_path):
    """As in production, but no job runs by itself."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(keeper, "in_test_run", lambda: False)
    monkeypatch.setattr(scheduler, "_start_thread", lambda *arguments: True)
    yield tmp_path / f"ratelimits-{os.geteuid()}"
    runtime.reset()  # while the database is there


def stop_with_no_sql():
    def refuse(*query):
        raise OperationalError("The database is down.")

    with connection.execute_wrapper(refuse):
        runtime.reset()


@pytest.fixture
def serve_and_stop(configure):
    """With no Redis, so that only the disk can have the calls."""
    configure(CACHE=None)
    return lambda calls: (tally(times=calls), stop_with_no_sql())


def in_history():
    periodic.run()
    return total()


def test_it_is_private_whatever_the_umask(folder, serve_and_stop):
    before = os.umask(0)
    try:
        serve_and_stop(3)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]
    assert in_history() == 3
    assert not list(folder.iterdir())


def test_nothing_stays_on_disk_when_sql_takes_it(folder, own_redis):
    own_redis.kill()
    tally(times=3)
    runtime.reset()
    assert not list(folder.glob("*"))
    assert total() == 3


def test_a_file_that_is_saved_twice_counts_and_refunds_once(own_redis, monkeypatch):
    """No ledger has an hourly limit, so only the refund itself can correct it."""
    acme = make_account(make_plan({"rate": "100/hour", "meter": "tokens"}))
    job = limiter.reserve(acme, 60, meter="tokens")
    own_redis.client.save()
    own_redis.kill()
    limiter.hit("notices the outage", "1/hour")
    job.settle(10)
    tally(times=3)
    stop_with_no_sql()
    own_redis.start()
    with monkeypatch.context() as patch:
        patch.setattr(disk, "remove", lambda name: None)
        periodic.run()
    assert in_history() == 3
    assert (acme.usage()[0].used, acme.statement().lines["tokens"].used) == (10, 10)


@pytest.mark.parametrize(
    "other", [{"NAME": "test_site"}, {"HOST": "replica"}, {"PORT": 6432}, {"USER": "staging"}]
)
def test_another_database_never_takes_it(serve_and_stop, settings, monkeypatch, other):
    def use(**changes):
        own = {"ENGINE": "django.db.backends.postgresql", "NAME": "site", **changes}
        known = {name: getattr(settings, name) for name in ("SECRET_KEY", "SECRET_KEY_FALLBACKS")}
        site = SimpleNamespace(DATABASES={"default": own}, **known)
        monkeypatch.setattr(leftovers, "settings", site)

    use()
    serve_and_stop(3)
    use(**other)
    assert in_history() == 0
    use(PASSWORD="rotated")
    assert in_history() == 3


def test_another_site_never_takes_it_but_a_rotated_secret_does(serve_and_stop, settings):
    serve_and_stop(3)
    own, settings.SECRET_KEY = settings.SECRET_KEY, "that of another site"
    assert in_history() == 0
    settings.SECRET_KEY_FALLBACKS = [own]
    assert in_history() == 3


def test_a_test_run_neither_takes_nor_leaves_any(folder, serve_and_stop, monkeypatch):
    serve_and_stop(3)
    files = list(folder.iterdir())
    monkeypatch.setattr(keeper, "in_test_run", scheduler.in_test_run)
    serve_and_stop(4)
    assert in_history() == 0
    assert list(folder.iterdir()) == files


def open_to_all(path):
    path.chmod(0o777)


def linked(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def anothers(path):
    if os.geteuid():
        pytest.skip("needs root, to give a file away")
    os.chown(path, 65534, -1)


SPOILERS = [open_to_all, linked, anothers]


@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_file_that_is_not_this_users_alone_is_not_read(folder, serve_and_stop, spoil):
    serve_and_stop(3)
    spoil(*folder.iterdir())
    serve_and_stop(4)
    assert in_history() == 4


@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_folder_that_is_not_this_users_alone_is_not_used(folder, serve_and_stop, spoil, caplog):
    serve_and_stop(3)
    spoil(folder)
    serve_and_stop(4)
    assert in_history() == 0
    assert len(list(folder.iterdir())) == 1
    assert "is not this user's alone" in caplog.text


def test_a_damaged_file_holds_up_no_other(folder, serve_and_stop, caplog):
    serve_and_stop(3)
    [file] = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    serve_and_stop(4)
    assert in_history() == 4
    assert "is damaged" in caplog.text
    assert not list(folder.iterdir())


@pytest.mark.parametrize(("age", "taken"), [(3 * DAY - 60, 3), (3 * DAY + 60, 0)])
def test_it_is_kept_for_three_days(folder, serve_and_stop, age, taken):
    serve_and_stop(3)
    os.utime(*folder.iterdir(), (time.time() - age,) * 2)
    assert in_history() == taken
    assert not list(folder.iterdir())


def test_the_folder_holds_at_most_256_mib(folder, serve_and_stop, caplog):
    serve_and_stop(3)
    (filler := folder / "of-another-site").touch()
    os.truncate(filler, 256 * 2**20 - 4096)
    serve_and_stop(4)
    assert "is full" in caplog.text
    assert in_history() == 3
    assert list(folder.iterdir()) == [filler]


def test_an_unwritable_disk_is_only_logged(serve_and_stop, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "file"))
    serve_and_stop(3)
    assert "cannot be left on disk" in caplog.text
    assert "Traceback" not in caplog.text
    assert in_history() == 0
