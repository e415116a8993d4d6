"""History and quotas equal the clients' own count, on real servers that meet real faults."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg

from tests.support.live_site.rig import SEED, Rig, constants, get, receive, send, state
from tests.support.postgres import SITE_SETTINGS
from tests.support.servers import eventually

WORKERS = 3
SETTINGS = """
MIDDLEWARE = ["tests.reporting.usage.month_end.shared_clock", *MIDDLEWARE]
"""
SMALL_QUOTA = """
from django.core.management import call_command
call_command("migrate", verbosity=0)
{seed}
APIKey.objects.update(expires_at=None)
Limit.objects.filter(plan__slug="hundred").update(rate="20/month")
"""
JANUARY, FEBRUARY, MARCH = (datetime(2031, month, 1, tzinfo=UTC) for month in (1, 2, 3))
REPORT = """
import json
from datetime import datetime
from ratelimits.engine import clock
from ratelimits.reporting.usage import meters
clock.supplied, edges = {now}, list(map(datetime.fromisoformat, {edges}))
print(json.dumps([
    {{u.subject: u.units for u in meters.between(*month) if u.meter == "requests"}}
    for month in zip(edges, edges[1:])
]))
"""


def test_across_a_months_end_a_frozen_redis_a_reload_and_an_empty_restart(
    own_redis, postgres, tmp_path
):
    """No periodic run ever comes."""

    def set_clock(now):
        (tmp_path / "next").write_text(str(now))
        (tmp_path / "next").replace(tmp_path / "now")

    def seed(site):
        return site.shell(SMALL_QUOTA.format(seed=SEED))

    def in_sql(query):
        with psycopg.connect(host="127.0.0.1", port=postgres.port, user="postgres") as database:
            return dict(database.execute(query).fetchall())

    set_clock(FEBRUARY.timestamp() - 1)
    settings = SITE_SETTINGS.format(port=postgres.port) + SETTINGS
    with (
        Rig(tmp_path, own_redis.url, settings, seed) as site,
        ThreadPoolExecutor(2 * WORKERS) as clients,
    ):
        url, server = site.gunicorn("--workers", WORKERS), site.processes[0]
        small, roomy = site.key("hundred"), [site.key("roomy") for _ in range(3)]
        served, pids = [Counter()], set()

        def call(keys):
            answers = list(clients.map(lambda key: get(url, key), keys))
            assert {answer.status for answer in answers} <= {200, 429}
            passed = [key for key, got in zip(keys, answers, strict=True) if got.status == 200]
            served[-1].update(f"a{key.account_id}" for key in passed)
            pids.update(answer.pid for answer in answers)
            return len(passed)

        eventually(lambda: call(roomy * 4) and len(pids) == WORKERS, within=60)
        assert call([small] * 30) == 20

        own_redis.freeze()
        call(roomy * 10)
        old = set(pids)
        server.send_signal(signal.SIGHUP)
        eventually(lambda: call(roomy * 4) and len(pids - old) == WORKERS, within=60)
        assert call([small] * 30) == 0

        own_redis.kill()
        own_redis.start()
        set_clock(FEBRUARY.timestamp())
        served.append(Counter())
        eventually(lambda: not any(clients.map(lambda _: state(url)["down"], range(30))))
        call([small] * 12 + roomy * 10)

        under_load = clients.submit(call, roomy * 40)
        own_redis.kill()
        own_redis.start()
        under_load.result()

        def used(key, amount):
            """By Redis. The page costs nothing, but is a request."""
            answer = get(url, key, "/left/")
            served[-1][f"a{key.account_id}"] += 1
            looks[f"a{key.account_id}"] += 1
            return None if answer.degraded else amount - answer.remaining

        def spent():
            return served[-1] - looks

        def in_redis():
            counts = {f"a{key.account_id}": used(key, 1_000_000) for key in roomy}
            return counts | {f"a{small.account_id}": used(small, 20)}

        looks = Counter()
        eventually(lambda: in_redis() == spent(), within=20, every=0.2)
        server.terminate()
        server.wait(60)

        assert in_sql("SELECT subject, used FROM ratelimits_quota") == spent()
        edges = [edge.isoformat() for edge in (JANUARY, FEBRUARY, MARCH)]
        assert (
            json.loads(site.shell(REPORT.format(now=FEBRUARY.timestamp(), edges=edges))) == served
        )
        by_day = "SELECT start, allowed FROM ratelimits_traffic WHERE span = 86400 ORDER BY start"
        assert list(in_sql(by_day).values()) == [month.total() for month in served]
        assert "Traceback" not in server.log.read_text()


def test_uvicorn_keeps_what_it_serves_after_sigterm_with_no_wrapper(own_redis, tmp_path):
    only_at_exit = constants(**{"reporting.usage.tallies._TICK": 3600})
    with Rig(tmp_path, own_redis.url, only_at_exit) as site:
        url, server, key = site.uvicorn("--no-access-log"), site.processes[0], site.key("roomy")
        slow = [send(url, f"/async-slow/?gate=gate-{number}", key) for number in range(20)]
        eventually(lambda: len(list(tmp_path.glob("gate-*.entered"))) == 20, within=30)
        server.terminate()
        eventually(lambda: "Shutting down" in server.log.read_text())
        for number in range(20):
            (tmp_path / f"gate-{number}").touch()
        assert [receive(connection).status for connection in slow] == [200] * 20
        assert server.wait(60) == 0
        assert site.tallied(key) == 20
