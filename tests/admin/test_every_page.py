"""What holds for all of the policy pages: warnings, permissions, queries and hostile text."""

import re
from datetime import timedelta

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from ratelimits import models
from ratelimits.reporting import health, periodic
from tests.admin.pages import ADMIN, staff, submit, told
from tests.support.policy import keyed_client, make_account, make_plan, statuses
from tests.support.site import Site

EDITABLE = ("plan", "limit", "endpoint", "account", "membership", "override", "apikey", "rule")
ALL = (*EDITABLE, "ban", "controls", "change")
HOSTILE = '"><img src=x onerror=alert(1)>{0}%s'


def populate(label, first=None):
    """One more row of each model. With `first`, one more of everything on its pages too."""
    slug, end = f"n{models.Plan.objects.count()}", timezone.now() + timedelta(days=1)
    plan = models.Plan.objects.create(slug=slug, name=label)
    endpoint = models.Endpoint.objects.create(match=f'{slug}"&', cost=50)
    account = make_account(plan, slug, name=label)
    made = {"plan": plan, "endpoint": endpoint, "account": account}
    for number, owner in enumerate(filter(None, (made, first))):
        user = User.objects.create(username=f"{label}{slug}{number}")
        models.Limit.objects.create(plan=plan, endpoint=owner["endpoint"], rate=f"1/{number + 1}h")
        limit = models.Limit.objects.create(plan=owner["plan"], endpoint=endpoint, rate="5/day")
        of = {"account": owner["account"]}
        made["membership"] = models.Membership.objects.create(user=user, **of)
        made["apikey"] = keyed_client(name=label, user=user, **of).key
        made["override"] = models.Override.objects.create(
            limit=limit, amount=9, ends_at=end, reason=label, author=user, **of
        )
    rule = models.Rule.objects.create(
        name=label + slug, account=account, user_agents=label, networks=f"::2 # {label}"
    )
    ban = models.Ban.objects.create(kind="ban", subject=slug, label=label, expires_at=end)
    return made | {
        "limit": limit,
        "rule": rule,
        "ban": ban,
        "change": models.Change.objects.first(),
    }


def pages_of(rows):
    yield from (f"{ADMIN}/{name}/" for name in ALL)
    yield from (f"{ADMIN}/{name}/add/" for name in EDITABLE)
    yield from (f"{ADMIN}/{name}/{row.pk}/change/" for name, row in rows.items())
    yield from (f"{ADMIN}/apikey/{rows['apikey'].pk}/{verb}/" for verb in ("rotate", "revoke"))


def test_queries_and_selects_do_not_grow_with_the_rows(admin_client):
    def queries():
        counts = {}
        admin_client.get(ADMIN + "/")  # the middleware reads the edited policy
        for url in pages_of(first):
            with CaptureQueriesContext(connection) as captured:
                html = admin_client.get(url).text
            assert ">unrelated<" not in html or url.count("/") == 4, url
            counts[url] = len(captured)
        return counts

    first = populate("first")
    queries()  # fills Django's cache of content types
    few = queries()
    for _ in range(3):
        populate("more", first)
    User.objects.create(username="unrelated")
    make_account(first["plan"], "unrelated", name="unrelated")

    assert {url: n for url, n in queries().items() if n > few[url]} == {}


def test_hostile_names_stay_text_and_no_script_is_inline_or_foreign(admin_client):
    rows = populate(HOSTILE)
    pages = [admin_client.get(url) for url in pages_of(rows)]
    pages.append(submit(admin_client, f"plan/{rows['plan'].pk}/change/"))
    assert "never afford" in told(pages[-1])
    pages.append(submit(admin_client, "apikey/add/", account=rows["account"].pk, name=HOSTILE))

    assert sum("&lt;img src=x" in page.text for page in pages) > 20
    for page in pages:
        assert page.status_code == 200
        assert "<img src=x" not in page.text
        assert not re.search(r'<script(?![^>]*src="/\w)|href="(https?:)?//', page.text)


def test_staff_with_no_permission_see_nothing(db):
    nobody = staff()

    assert {nobody.get(url).status_code for url in pages_of(populate("x"))} == {403}


def test_staff_who_may_only_view_can_read_everything_and_change_nothing(db):
    rows, viewer = populate("x"), staff(*(f"view_{name}" for name in ALL))
    recorded = models.Change.objects.count()

    for url in pages_of(rows):
        writes = url.endswith(("/add/", "/rotate/", "/revoke/"))
        assert viewer.get(url).status_code == (403 if writes else 200), url
        if writes or (url.endswith(("/change/", "/controls/")) and url != f"{ADMIN}/change/"):
            assert viewer.post(url, {"name": "y"}).status_code == 403, url
    assert models.Change.objects.count() == recorded


def test_the_record_of_changes_is_read_only_even_for_a_superuser(admin_client, acme):
    change = models.Change.objects.filter(kind="account").get()

    assert "account Acme" in admin_client.get(f"{ADMIN}/change/?kind=account").text
    for page in ("add", f"{change.pk}/change", f"{change.pk}/delete"):
        assert admin_client.post(f"{ADMIN}/change/{page}/", {"post": "yes"}).status_code == 403


def warnings_on(client, url):
    found = re.search(r'id="ratelimits-warnings">(.*?)</ul>', client.get(url).text, re.DOTALL)
    return found[1] if found else ""


def test_every_list_shows_failing_findings_and_incident_switches(admin_client):
    names = [m._meta.model_name for m in admin.site._registry if m._meta.app_label == "ratelimits"]
    told(submit(admin_client, "controls/", scale_percent=50, shadow_all="on"))

    for url in (f"{ADMIN}/", *(f"{ADMIN}/{name}/" for name in names)):
        shown = warnings_on(admin_client, url)
        for text in ("no plans", "never run", "scaled to 50%", "Shadow mode is on"):
            assert text in shown, url

    make_plan(default_for="anonymous")
    periodic.run()
    told(submit(admin_client, "controls/", scale_percent=100, shadow_all=None))
    failing = [finding for finding in health.report() if not finding.ok]
    assert {finding.name for finding in failing} <= {"Alerts"}
    assert warnings_on(admin_client, f"{ADMIN}/plan/").count("<li") == len(failing)


def test_the_incident_switches_take_effect_and_are_recorded(admin_client, acme):
    client = keyed_client(acme)

    submit(admin_client, "controls/", scale_percent=33)
    assert statuses(client, 2) == [200, 429]
    submit(admin_client, "controls/", shadow_all="on")
    assert statuses(client, 2) == [200, 200]

    assert "(%): 100 → 33" in models.Change.objects.filter(author="admin").last().summary
    assert models.Controls.objects.count() == 1


PEOPLE = """
import uuid
from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models

class Person(AbstractBaseUser):
    code = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    is_staff = models.BooleanField(default=False)
    USERNAME_FIELD = "email"
    objects = BaseUserManager()

    def has_perm(self, *args):
        return self.is_staff

    has_module_perms = has_perm
"""
SCENE = """
from django.core.management import call_command
from django.test import Client
from django.test.utils import setup_test_environment
from people.models import Person
from tests.admin.pages import *
from tests.support.policy import *
setup_test_environment()
call_command("migrate", run_syncdb=True, verbosity=0)
call_command("check")
boss = Person.objects.create(email="boss@example.com", is_staff=True)
ann = Person.objects.create(email="ann@example.com")
acme, client = make_account(make_plan("5/minute")), Client()
client.force_login(boss)
found = client.get(f"{ADMIN}/account/users/?term=ANN").json()["results"][0]["id"]
override = {"percent": 200, "ends_at_0": "2099-01-01", "ends_at_1": "00:00", "reason": "x"}
rows = {"memberships": [{"user": found}], "overrides": [override]}
told(submit(client, f"account/{acme.pk}/change/", rows))
told(submit(client, f"account/{acme.pk}/change/"))
assert 'id="secret"' in submit(client, "apikey/add/", account=acme.pk, name="x", user=found).text
assert 'id="secret"' in submit(client, "apikey/1/rotate/").text
for page in ("apikey/?q=ann", "apikey/1/change/", "membership/?q=ann", "account/1/change/"):
    assert "ann@example.com" in client.get(f"{ADMIN}/{page}").text, page
call_command("ratelimits_key", "issue", "acme", "--user", ann.email, "--expires", "2099-01-01")
print(ann.ratelimits_keys.count(), acme.overrides.get().author)
"""


def test_a_bare_custom_user_model_that_is_not_in_the_admin_with_naive_times(tmp_path):
    (tmp_path / "people").mkdir()
    (tmp_path / "people" / "models.py").write_text(PEOPLE)
    settings = (
        "INSTALLED_APPS += ['people']; AUTH_USER_MODEL = 'people.Person'; USE_TZ = False\n"
        "MIGRATION_MODULES = {app.rpartition('.')[2]: None for app in INSTALLED_APPS}\n"
        "USE_THOUSAND_SEPARATOR = True"
    )

    with Site(tmp_path, settings=settings, migrated=False) as site:
        assert site.shell(SCENE).endswith("3 boss@example.com")
