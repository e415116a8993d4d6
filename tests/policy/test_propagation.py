"""Edits reach every process, and what a process knows serves when SQL fails."""

import contextlib
import signal

import pytest

from tests.support.docs import example
from tests.support.live_site.rig import (
    SEED,
    Rig,
    Traffic,
    answered,
    constants,
    everywhere,
    get,
    hasty,
    send,
    statuses,
)
from tests.support.postgres import NO_POSTGRES, POSTGRES, PostgresServer
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def urls(rig):
    return rig.pair()


def test_an_edit_and_a_revocation_reach_every_process(rig, urls):
    spent, revoked = rig.key("five"), rig.key("roomy")
    assert statuses(urls[0], spent, 5) == [200] * 5
    everywhere(urls, spent, 429, 0)
    everywhere(urls, revoked, 200, 0)
    rig.shell("limit = Limit.objects.get(plan__slug='five'); limit.rate = '500/hour'; limit.save()")
    everywhere(urls, spent, 200)
    rig.shell(f"APIKey.objects.get(name={revoked.name!r}).revoke()")
    everywhere(urls, revoked, 401)


def test_an_edit_that_is_rolled_back_never_does(rig, urls):
    key, marker = rig.key("roomy"), rig.key("roomy")
    everywhere(urls, marker, 200, 0)
    rig.shell(
        "from django.db import transaction\n"
        "from tests.support.live_site.rig import Key, everywhere\n"
        "with transaction.atomic():\n"
        f"    APIKey.objects.get(name={key.name!r}).revoke()\n"
        "    Limit.objects.create(plan=Plan.objects.get(slug='roomy'), rate='0/minute')\n"
        f"    everywhere({urls!r}, {key!r}, 200, 0)\n"
        "    transaction.set_rollback(True)\n"
        f"APIKey.objects.get(name={marker.name!r}).revoke()"
    )
    everywhere(urls, marker, 401)  # so every process has looked since
    everywhere(urls, key, 200, 0)


def test_a_lost_version_and_edits_past_signals_are_caught_up_with(rig, tmp_path):
    url = rig.redis.url.replace("/0", "/1")
    with Rig(tmp_path, url, constants(**{"policy.live._CHECK_EVERY": 1})) as site:
        slow, key, other = site.gunicorn(), site.key("roomy"), site.key("roomy")
        assert get(slow, key).status == 200
        settings = site.folder / "live_settings.py"
        settings.write_text(settings.read_text() + hasty(1))
        quick = site.gunicorn()
        assert get(quick, other).status == 200

        site.shell(
            "from django.conf import settings; settings.RATELIMITS['CACHE'] = None\n"
            "from ratelimits import runtime; runtime.reset()\n"
            f"APIKey.objects.get(name={key.name!r}).revoke()\n"
            "Limit.objects.filter(plan__slug='roomy').update(rate='0/month')"
        )
        everywhere([slow], key, 401, 3)  # its routine check is a second apart
        everywhere([quick], other, 403, 3)


@contextlib.contextmanager
def hanging(postgres):
    postgres.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        postgres.process.send_signal(signal.SIGCONT)


@pytest.mark.skipif(not POSTGRES, reason=NO_POSTGRES)
def test_known_keys_and_the_snapshot_serve_while_sql_is_down_or_hangs(rig, tmp_path):
    def seed(site):
        site.manage("migrate")
        return site.shell(SEED)

    with PostgresServer() as postgres:
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
        database |= {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": "postgres"}
        settings = f"DATABASES = {{'default': {database!r}}}\n{hasty(2)}"
        settings += example("failures", "SQL fails") + "DATABASES['default']['OPTIONS']"
        settings += "['connect_timeout'] = 60\n" + constants(**{"policy.cache._HUNG": (0.2, 300)})
        with Rig(tmp_path, rig.redis.url.replace("/0", "/2"), settings, seed) as site:
            urls = site.pair()
            steady, small, unknown, revoked = map(site.key, ("roomy", "five", "roomy", "roomy"))
            everywhere(urls, revoked, 200, 0)
            site.shell(f"APIKey.objects.get(name={revoked.name!r}).revoke()")
            everywhere(urls, revoked, 401)
            everywhere(urls, small, 200, 0)
            site.shell("Rule.objects.create(name='Scraper', user_agents='scraper')")
            scraper = {"User-Agent": "scraper"}
            eventually(lambda: send(urls[0], "/plain/", None, scraper).getresponse().status == 403)

            with Traffic(urls, steady) as traffic:
                postgres.stop()
                traffic.more(seconds=2.5)  # all that the processes hold is now stale
                assert statuses(urls[0], small, 4) == [200] * 3 + [429]
                everywhere(urls, unknown, 503, 0)
                everywhere(urls, revoked, 401, 0)
                late = site.gunicorn()  # which finds the policy in Redis
                assert send(late, "/plain/", None, scraper).getresponse().status == 403
                postgres.start()
                everywhere(urls, unknown, 200, 10)

                traffic.more(seconds=1.5)  # until the background threads have caught up
                with hanging(postgres):
                    traffic.more(seconds=2.5)
                    calls = [send(url, "/plain/", steady) for url in urls]
                    eventually(lambda: answered(calls) == calls)
                    assert {answer.status for answer in traffic.more()} == {200}
