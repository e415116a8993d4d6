"""Load the released rows, migrate, use the site as its customers would, and print what is found."""

import json
import sys
from datetime import timedelta

import django
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.models import Sum
from django.test import Client

from tests.upgrade.record import ALGORITHMS, FIXTURES, NOON

ROWS = [json.loads(line) for line in (FIXTURES / "rows.jsonl").read_text().splitlines()]
KEYS, TICKETS = json.loads((FIXTURES / "held.json").read_text()).values()


def load_and_migrate():
    call_command("migrate", "auth", verbosity=0)
    call_command("migrate", "ratelimits", "0001", verbosity=0)
    loader = MigrationLoader(connection)
    then = loader.project_state([*loader.graph.leaf_nodes("auth"), ("ratelimits", "0001_initial")])
    models = {m._meta.label: m for m in then.apps.get_models(include_auto_created=True)}
    with transaction.atomic(), connection.cursor() as cursor:
        for label, row in ROWS:
            models[label](**row).save()
        for statement in connection.ops.sequence_reset_sql(no_style(), models.values()):
            cursor.execute(statement)
    call_command("migrate", verbosity=0)


def rows():
    """Each released row as it is now, in its released columns. Follow a renamed one here."""
    models = {m._meta.label: m for m in apps.get_models(include_auto_created=True)}
    gone = {"loss": 0}  # of Run: each quota now says whether it waits to be restored

    def now(label, row):
        kept = row.keys() - gone.keys()
        found = models[label]._base_manager.filter(pk=row["id"]).values(*kept).first()
        return found and found | {name: gone[name] for name in row.keys() - kept}

    return [[label, now(label, row)] for label, row in ROWS]


def history():
    from ratelimits.models import Account, Refusal, Span, Traffic, Usage
    from ratelimits.reporting import periodic
    from ratelimits.reporting.usage import meters

    periodic.run()
    periodic.run()  # nothing counts twice
    acme = Usage.objects.filter(span=Span.DAY, subject=Account.objects.get(slug="acme").subject)
    strangers = Refusal.objects.filter(span=Span.DAY, plan="anonymous")
    day = meters.between(NOON - timedelta(hours=1), NOON + timedelta(hours=1), [acme[0].subject])
    return {
        "meters": {used.meter: used.units for used in day},
        "acme": acme.aggregate(calls=Sum("allowed"), units=Sum("units")),
        "refusals": strangers.aggregate(n=Sum("count"))["n"],
        "allowed": Traffic.objects.filter(span=Span.DAY).aggregate(n=Sum("allowed"))["n"],
    }


def call(key=None, path="/api/lookup/", address="127.0.0.1"):
    return Client(headers={"X-API-Key": KEYS[key]} if key else {}, REMOTE_ADDR=address).get(path)


def counts():
    from ratelimits import limiter

    def left(key, rate, algorithm):
        return limiter.peek(key, limiter.Rate.parse(rate, algorithm=algorithm)).remaining

    return {
        "quota": int(call("issued")["RateLimit-Remaining"]),
        "plans": {name: [call(name).status_code for _ in range(7)] for name in ALGORITHMS},
        "code": {name: left(name, "10/hour", name) for name in ALGORITHMS},
        "paced": left("paced", "1/hour", "leaky_bucket"),
    }


def access():
    addresses = ("192.0.2.1", "192.0.2.2", "203.0.113.5", "198.51.100.9")
    return {
        "keys": {name: call(name).status_code for name in KEYS.keys() - ALGORITHMS},
        "user": call("issued", "/api/private/").json(),
        "scoped": [call(name, "/api/report/").status_code for name in ("issued", "successor")],
        "addresses": [call(address=address).status_code for address in addresses],
    }


def logins():
    def attempt(number, name, password):
        client = Client(REMOTE_ADDR=f"10.0.3.{number}")
        return client.post("/login/", {"username": name, "password": password}).status_code

    return {
        "ann": attempt(9, "ann", "right"),
        "bob": [attempt(number, "bob", "wrong") for number in range(3)],
    }


def tickets():
    from ratelimits import limiter
    from ratelimits.models import Account

    def slot_is_free():
        try:
            with limiter.slot("export", "1 concurrent"):
                return True
        except limiter.Refused:
            return False

    acme = Account.objects.get(slug="acme")
    tokens, free = [], [slot_is_free()]
    for step in (
        lambda: None,
        lambda: limiter.settle(TICKETS["reservation"], 50),
        lambda: limiter.settle(TICKETS["reservation"], 50),
        lambda: limiter.charge(TICKETS["charge"], 25, meter="tokens"),
    ):
        step()
        tokens.append(limiter.charge(acme, 0, meter="tokens").remaining)
    with limiter.resume(TICKETS["slot"]):
        pass
    return {"tokens": tokens, "slot": [*free, slot_is_free()]}


def edited():
    """Before any call of this release, the month becomes a year."""
    from ratelimits.models import Account, Limit

    def used():
        return [entry.used for entry in acme.usage() if entry.meter == "tokens"]

    acme, row = Account.objects.get(slug="acme"), Limit.objects.get(meter="tokens")
    before, row.rate = used(), "1000/year"
    row.save()
    return [before, used()]


if __name__ == "__main__":
    django.setup()
    from ratelimits.scheduler import Scheduler
    from ratelimits.testing import manual_clock

    Scheduler.paused = True
    with manual_clock(NOON):
        load_and_migrate()
        found = {step: globals()[step]() for step in sys.argv[1:]}
    print(json.dumps(found, default=str))
