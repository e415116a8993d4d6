"""Every statement equals the clients' own count, after a month on real servers with real faults."""

import json
import random
import signal
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pytest

from tests.reporting.billing.books import utc
from tests.reporting.usage.test_exactness import SETTINGS
from tests.support.live_site.rig import Rig, get
from tests.support.postgres import NO_POSTGRES, POSTGRES, PostgresServer
from tests.support.servers import eventually

WORKERS, ACCOUNTS, CALLS_A_DAY = 4, 50, 90
DAYS = [utc(1, 1, 19) + timedelta(days) for days in range(0, 31, 3)]
UPGRADE, EXPIRY = utc(1, 18), utc(1, 24)
PLANS = {"hard": (1000, 0), "capped": (1000, 500), "soft": (800, None), "pro": (1600, None)}
CALENDARS = [(1, "UTC"), (1, "Asia/Kolkata"), (26, "America/St_Johns"), (31, "Asia/Kathmandu")]
SEED = """
import json
from datetime import datetime
from django.core.management import call_command
from ratelimits.engine import clock
from tests.support.policy import make_account, make_plan
call_command("migrate", verbosity=0)
clock.supplied, read, keys = {now}, lambda at: at and datetime.fromisoformat(at), []
plans = {{
    slug: make_plan(dict(rate=f"{{amount}}/month", meter="tokens", overage=overage), slug=slug)
    for slug, (amount, overage) in {plans}.items()
}}
for slug, plan, day, zone, upgrade, credits in json.loads({customers!r}):
    account = make_account(plans[plan], slug, billing_day=day, time_zone=zone)
    if upgrade:
        account.change_plan(plans["pro"], at=read(upgrade))
    for units, expiry in credits:
        Credit.objects.create(account=account, meter="tokens", units=units, expires_at=read(expiry))
    keys.append((slug, APIKey.objects.issue(account=account, name=slug, expires_at=None)[1], 0))
print(json.dumps({{"all": keys[::-1]}}))
"""


class Customer(NamedTuple):
    slug: str
    plan: str
    billing_day: int
    time_zone: str
    upgrade: datetime | None
    credits: list  # each one's units and expiry, soonest first

    def period_of(self, at):
        """Its start. Both December and January have every billing day."""
        zone = ZoneInfo(self.time_zone)
        months = ((2030, 12), (2031, 1), (2031, 2))
        days = (self.billing_day, self.billing_day, min(self.billing_day, 28))
        starts = (
            datetime(*month, day, tzinfo=zone) for month, day in zip(months, days, strict=True)
        )
        return max(start for start in starts if start <= at)

    def own_count(self, served):
        """What each period should say, from the time, label and tokens of the calls served."""
        periods, credits = defaultdict(Counter), [list(credit) for credit in self.credits]
        for at, label, tokens in served:
            count = periods[self.period_of(at)]
            amount, _ = PLANS["pro" if self.upgrade and at >= self.upgrade else self.plan]
            included = min(tokens, max(amount - count["included"], 0))
            rest = tokens - included
            for credit in (c for c in credits if c[1] is None or at < c[1]):
                part = min(rest, credit[0])
                credit[0], rest = credit[0] - part, rest - part
            count.update({"requests": 1, "used": tokens, label: tokens, "included": included})
            count.update(from_credits=tokens - included - rest, overage=rest)
        return {(self.slug, start): +count for start, count in periods.items()}


def customer(number, dice):
    return Customer(
        f"c{number}",
        dice.choice(["hard", "capped", "soft"]),
        *dice.choice(CALENDARS),
        dice.choice([None, None, UPGRADE]),
        dice.choice([[], [(400, None)], [(700, EXPIRY), (150, None)]]),
    )


def stated(statement):
    line = statement["lines"]["tokens"]
    figures = {name: line[name] for name in ("used", "included", "from_credits", "overage", "late")}
    return +Counter(figures | line["by_label"], requests=statement["lines"]["requests"]["used"])


@pytest.mark.skipif(not POSTGRES, reason=NO_POSTGRES)
def test_a_month_with_credits_overage_a_plan_change_a_reload_and_a_restart(own_redis, tmp_path):
    dice = random.Random(14)
    customers = [customer(number, dice) for number in range(ACCOUNTS)]
    served, reached, pids, refused = defaultdict(list), Counter(), set(), []

    def set_clock(at):
        (tmp_path / "next").write_text(str(at.timestamp()))
        (tmp_path / "next").replace(tmp_path / "now")

    def seed(site):
        listed = json.dumps(customers, default=datetime.isoformat)
        return site.shell(SEED.format(now=DAYS[0].timestamp(), plans=PLANS, customers=listed))

    def call(at, key, label, tokens):
        answer = get(url, key, f"/chat/?model={label}&tokens={tokens}")
        assert answer.status in (200, 429)
        pids.add(answer.pid)
        return key.name, answer.status, (at, label, tokens)

    def traffic(at, count, meanwhile=lambda: None):
        calls = [
            clients.submit(call, at, dice.choice(keys), *dice.choice(work)) for _ in range(count)
        ]
        calls[count // 3].result()
        meanwhile()
        for slug, status, facts in (each.result() for each in calls):
            (served[slug] if status == 200 else refused).append(facts)
            reached.update(requests=status == 200, tokens=facts[2] * (status == 200))

    def in_sql():
        totals = json.loads(get(url, path="/tick/").body)
        return all(totals.get(meter) == units for meter, units in reached.items())

    def restart_redis():
        own_redis.kill()
        own_redis.start()

    set_clock(DAYS[0])
    work = [(label, tokens) for label in ("large", "small") for tokens in range(1, 260)]
    with PostgresServer() as postgres, ThreadPoolExecutor(2 * WORKERS) as clients:
        settings = SETTINGS.format(port=postgres.port)
        settings += 'ROOT_URLCONF = "tests.reporting.billing.month_site"'
        with Rig(tmp_path, own_redis.url, settings, seed) as site:
            url, server = site.gunicorn("--workers", WORKERS, "--preload"), site.processes[0]
            keys = [site.key("all") for _ in customers]
            faults = {4: lambda: server.send_signal(signal.SIGHUP), 8: restart_redis}
            for number, day in enumerate(DAYS):
                set_clock(day)
                traffic(day, CALLS_A_DAY, faults.get(number, lambda: None))
                eventually(in_sql, within=30)
            set_clock(utc(3, 2))
            assert in_sql()
            statements = json.loads(site.manage("ratelimits_statements", "--format=json").stdout)
            assert "Traceback" not in server.log.read_text()

    expected = {}
    for each in customers:
        expected |= each.own_count(served[each.slug])
    assert {
        (s["account"], datetime.fromisoformat(s["starts_at"])): stated(s)
        for s in statements
        if s["lines"]["requests"]["used"] or "tokens" in s["lines"]
    } == expected
    assert len(pids) > WORKERS and refused and len(served) == ACCOUNTS
    for figure in ("from_credits", "overage"):
        assert sum(count[figure] > 0 for count in expected.values()) >= 10
