"""On SQLite with Django's defaults, our writes and the site's fail none of each other's."""

import pytest

from tests.support.site import Site

BESIDE_A_WRITER = """
import sqlite3, threading
from django.db import connection
account = Account.objects.create(slug="a", name="A", plan=Plan.objects.create(slug="p", name="P"))
other = sqlite3.connect(connection.settings_dict["NAME"], check_same_thread=False)
other.execute("UPDATE ratelimits_plan SET name = 'Q'")
threading.Timer(0.3, other.commit).start()
print(APIKey.objects.issue(account=account, name="ci")[0].name)
"""
# As a login does under ATOMIC_REQUESTS: read, work, and then write.
INSIDE_THE_SITES_TRANSACTION = """
import threading
from django.db import connection, transaction
from ratelimits import limiter
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.scheduler import Scheduler
Scheduler.paused = True
connection.cursor().execute("PRAGMA journal_mode=DELETE")
plan = Plan.objects.create(slug="p", name="P")
limiter.admit(Account.objects.create(slug="a", name="A", plan=plan))
tallies().flush()
background = threading.Thread(target=%s)
with transaction.atomic():
    Plan.objects.count()
    background.start()
    background.join(0.5)  # it cannot end, and has long since come to its first write
    Plan.objects.update(name="Q")
background.join()
print(Plan.objects.get().name, Traffic.objects.exists())
"""
DURING_A_LONE_WRITE = """
import threading
from django.db import connection, transaction
from django.db.models import Func
from ratelimits.models.writing import giving_way
connection.cursor().execute("PRAGMA journal_mode=DELETE")
Plan.objects.create(slug="p", name="P")
under_way, site_has_written = threading.Event(), threading.Event()
def slowly():
    under_way.set()
    site_has_written.wait(5)
    return "ours"
@giving_way()
def write():
    connection.ensure_connection()
    connection.connection.create_function("slowly", 0, slowly)
    Plan.objects.update(slug=Func(function="slowly"))
background = threading.Thread(target=write)
with transaction.atomic():
    Plan.objects.count()
    background.start()
    under_way.wait(0.5)  # which it must not be
    Plan.objects.update(name="Q")
    site_has_written.set()
background.join()
print(*Plan.objects.values_list("name", "slug").get())
"""


@pytest.mark.parametrize("work", ["tallies().keeper.tick", "periodic.run"])
def test_background_work_waits_for_the_sites_transaction(tmp_path, work):
    site = Site(tmp_path, settings='DATABASES["default"]["OPTIONS"] = {}\n')
    assert site.shell(INSIDE_THE_SITES_TRANSACTION % work) == "Q True"


def test_so_does_a_background_write_outside_any_transaction(tmp_path):
    site = Site(tmp_path, settings='DATABASES["default"]["OPTIONS"] = {}\n')
    assert site.shell(DURING_A_LONE_WRITE) == "Q ours"


def test_issuing_a_key_waits_for_the_periodic_run(tmp_path):
    site = Site(tmp_path, settings='DATABASES["default"]["OPTIONS"] = {}\n')
    assert site.shell(BESIDE_A_WRITER) == "ci"
