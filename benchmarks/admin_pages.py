"""Every admin page on PostgreSQL, with 10,000 accounts and a million usage rows.

Run it with `python -m benchmarks.admin_pages`. It exits with 1 if a page takes 500 ms or more, or
more queries than it does on a site with three accounts.
"""

import statistics
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace

from django.db import connection, transaction
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from benchmarks.harness import table
from benchmarks.periodic import ACCOUNTS, configure, populate, timed
from tests.site import settings as site
from tests.support.postgres import PostgresServer
from tests.support.servers import RedisServer

# All of the accounts are on one plan, and every row is recent enough for some page to read it.
SLICES = {86400: 30, 3600: 50, 60: 20}
FEW, REFUSED_ONE_IN, OPEN_ALERTS, RUNS, TARGET = 3, 5, 1000, 5, 0.5
ADMIN = "/admin/ratelimits/"


def fill(accounts: int) -> None:
    """Beside usage: refusals, traffic, quotas, members, overrides, changes, alerts and bans."""
    from django.contrib.auth.models import User

    from ratelimits import models

    populate(SLICES, accounts)
    every, later = list(models.Account.objects.order_by("pk")), timezone.now() + timedelta(days=1)
    users = User.objects.bulk_create(User(username=a.slug) for a in every)
    rows = {
        models.Membership: [{"account": a, "user": u} for a, u in zip(every, users, strict=True)],
        models.Override: [{"account": a, "percent": 200, "ends_at": later} for a in every],
        models.Change: [{"kind": "account", "account_id": a.pk} for a in every] * 5,
        models.Quota: [
            {"subject": a.subject, "amount": 100, "used": 99 - n % 100, "ends_at": later}
            for n, a in enumerate(every)
        ],
        models.Alert: [{"subject": a.subject, "title": a.name} for a in every[:OPEN_ALERTS]],
        models.Delivery: [{"channel": "email", "state": "sent"} for _ in every[:OPEN_ALERTS]],
        models.Ban: [
            {"kind": "ban", "subject": f"i10.0.{n >> 8}.{n & 255}", "expires_at": later}
            for n in range(accounts)
        ],
        models.Endpoint: [{"match": "lookup"}],
        models.Rule: [{"name": "Office", "networks": "192.0.2.0/24"}],
    }
    for model, fields in rows.items():
        model.objects.bulk_create((model(**row) for row in fields), batch_size=2000)
    usage = models.Usage._meta.db_table
    with connection.cursor() as cursor:
        shared = "span, start, digest, subject, name, plan, key_id, endpoint"
        cursor.execute(
            f"""INSERT INTO {models.Refusal._meta.db_table}
                ({shared}, code, "limit", limit_id, count)
            SELECT {shared}, CASE (key_id + extract(epoch FROM start)::bigint / span) %% 7
                WHEN 6 THEN 'shadow' ELSE 'rate_limit_exceeded' END,
                '10000/hour', 0, 1 + key_id %% 97
            FROM {usage} WHERE (key_id - %s) %% {REFUSED_ONE_IN} = 0""",
            [models.APIKey.objects.earliest("pk").pk],
        )
        cursor.execute(
            f"""INSERT INTO {models.Traffic._meta.db_table}
                (span, start, digest, allowed, refused, shed, errors, seconds)
            SELECT span, start, 0, sum(allowed), count(*), 0, 1, 9 FROM {usage} GROUP BY 1, 2"""
        )
        cursor.execute("ANALYZE")


def pages() -> Iterator[tuple[str, str]]:
    """A name and an address for each."""
    from django.contrib import admin
    from django.contrib.auth.models import User

    from ratelimits import models

    account = models.Account.objects.earliest("pk")
    client = f"traffic/client/{account.subject}/"
    request = SimpleNamespace(user=User(is_superuser=True))
    yield "index", ""
    for period in ("hour", "day", "month"):
        yield f"dashboard, {period}", f"traffic/?period={period}"
        yield f"support page, {period}", f"{client}?period={period}"
        yield f"site CSV, {period}", f"traffic/csv/?period={period}"
    yield "support page, at a time", f"{client}?at={timezone.now() - timedelta(minutes=9):%H:%M}"
    yield "support page, an address", "traffic/client/i10.0.0.0/"
    yield "support page, meters", f"traffic/meters/{account.subject}/"
    yield "client CSV, month", f"traffic/csv/{account.subject}/?period=month"
    yield from ((name, f"traffic/{name}/{account.subject}/") for name in ("reset", "raise", "plan"))
    yield "look-up, part of a name", "traffic/find/?q=c"
    yield "look-up, no match", "traffic/find/?q=nobody"
    for model, model_admin in admin.site._registry.items():
        name = model._meta.model_name
        if model._meta.app_label != "ratelimits" or model is models.Traffic:
            continue
        yield f"{name} list", f"{name}/"
        if model_admin.search_fields:
            yield f"{name} search", f"{name}/?q=c"
        if model_admin.has_add_permission(request):
            yield f"{name} add", f"{name}/add/"
        if row := account.plan if model is models.Plan else model.objects.order_by("pk").first():
            yield f"{name} change", f"{name}/{row.pk}/change/"
    key = account.keys.get().pk
    yield from ((f"apikey {verb}", f"apikey/{key}/{verb}/") for verb in ("rotate", "revoke"))


def visit(client: Client, runs: int) -> dict[str, tuple[int, list[float]]]:
    """Each page's queries, and the time of each visit to it."""
    client.get(ADMIN)  # reads the policy, and loads the templates that all pages share
    found = {}
    for name, url in pages():

        def get(url: str = url) -> None:
            if (status := client.get(ADMIN + url, follow=True).status_code) != 200:
                raise SystemExit(f"{url} answered {status}.")

        times = [timed(get) for _ in range(runs)]
        with CaptureQueriesContext(connection) as queries:
            get()
        found[name] = len(queries), times
    return found


def measure() -> list[str]:
    """Returns what missed its target."""
    from django.contrib.auth.models import User

    from ratelimits import runtime
    from ratelimits.models import Refusal, Usage

    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    with transaction.atomic():
        fill(FEW)
        few = visit(client, 1)
        transaction.set_rollback(True)
    runtime.reset()
    fill(ACCOUNTS)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM")  # or autovacuum would start on the new rows while pages are timed
    many = visit(client, RUNS)

    print(f"{ACCOUNTS:,} accounts, {Usage.objects.count():,} usage rows", end=", ")
    print(f"{Refusal.objects.count():,} refusal rows. {RUNS} visits to each page.\n")
    rows = [
        (name, few[name][0], n, *(f"{f(times) * 1000:.0f}" for f in (statistics.median, max)))
        for name, (n, times) in many.items()
    ]
    table(("Page", f"Queries with {FEW} accounts", "Queries", "Median ms", "Slowest ms"), rows)
    return [name for name, (n, times) in many.items() if n > few[name][0] or max(times) >= TARGET]


def main() -> None:
    from ratelimits import runtime

    names = ("ALLOWED_HOSTS", "INSTALLED_APPS", "MIDDLEWARE", "ROOT_URLCONF", "STATIC_URL")
    names += ("TEMPLATES", "TIME_ZONE")
    with PostgresServer() as postgres, RedisServer() as redis:
        configure(postgres, redis, **{name: getattr(site, name) for name in names})
        missed = measure()
        runtime.reset()
    if missed:
        raise SystemExit(f"Too slow, or with more queries as rows grow: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
