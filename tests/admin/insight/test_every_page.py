"""What holds for all of these pages: permissions, queries, hostile text and other settings."""

import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation
from django.utils.html import escape

from ratelimits import models
from ratelimits.models.changes import acting
from ratelimits.reporting import periodic
from tests.admin.insight.pages import DASHBOARD, support
from tests.admin.pages import ADMIN, effects, filled, staff
from tests.support.policy import keyed_client, make_account, make_plan, statuses

ACTIONS = ("reset", "raise", "plan")
HOSTILE = '"><img src=x onerror=alert(1)> <!channel> =cmd() {0}%s\nsecond line'


@pytest.fixture
def plan(db):
    each = ({"rate": "9/hour", "per": per} for per in ("key", "user"))
    return make_plan("2/day", {"rate": "1/minute", "shadow": True}, *each)


def populate(plan, name, account=None):
    """One more of everything that the pages list, on a new account or on this one."""
    slug = f"n{User.objects.count()}"
    with acting(name):
        account = account or make_account(plan, slug, name=name)
        user = User.objects.create(username=name + slug)
        models.Membership.objects.create(account=account, user=user)
        times = {"starts_at": timezone.now() - timedelta(hours=1), "ends_at": timezone.now()}
        models.Override.objects.create(account=account, percent=200, reason=name, **times)
        statuses(keyed_client(account, name=name, user=user), 3)
    periodic.run()
    models.Alert.objects.create(title=name, subject=account.subject)
    return account


def pages_of(account):
    yield from (f"{DASHBOARD}{page}" for page in ("", "csv/", "find/?q=n"))
    yield from (support(account.subject, page) for page in ("client", "meters", "csv", *ACTIONS))
    yield support(account.subject) + "?at=12:00"


def test_queries_do_not_grow_with_the_rows(admin_client, plan):
    def queries():
        counts = {}
        admin_client.get(DASHBOARD)  # the middleware reads the edited policy
        for url in (*pages_of(first), f"{ADMIN}/plan/{plan.pk}/change/"):
            with CaptureQueriesContext(connection) as captured:
                assert admin_client.get(url).status_code == 200
            counts[url] = len(captured)
        return counts

    first = populate(plan, "first")
    populate(plan, "second")
    few = queries()
    for account in (None, None, None, first, first, first):
        populate(plan, "more", account)

    assert {url: n for url, n in queries().items() if n > few[url]} == {}


def test_hostile_names_stay_text_and_no_script_is_inline_or_foreign(admin_client, plan):
    account = populate(plan, HOSTILE)
    populate(plan, "another")
    pages = [admin_client.get(url) for url in pages_of(account) if "csv" not in url]
    pages.append(admin_client.get(f"{DASHBOARD}find/", {"q": HOSTILE[:30] + "?"}))
    pages.append(admin_client.get(support(account.subject), {"at": HOSTILE}))
    pages.append(admin_client.get(support(f"t{HOSTILE[:30]}")))
    pages.append(admin_client.post(support(account.subject, "reset"), follow=True))

    for page in pages:
        assert page.status_code == 200
        assert escape(HOSTILE[1:20]) in page.text
        assert not re.search("<img src=x|<!channel", page.text)
        assert not re.search(r'<script(?![^>]*src="/\w)|(href|src)="(https?:)?//', page.text)
    name = admin_client.get(support(account.subject, "csv"))["Content-Disposition"]
    assert re.fullmatch(r'attachment; filename="[\w-]+\.csv"', name)


def test_a_stray_parameter_named_like_a_dicts_method_is_ignored(admin_client, acme):
    page = admin_client.get(support(acme.subject), {"items": "5", "period": "day"})
    assert '<input type="hidden" name="period" value="day">' in page.text


def test_staff_with_no_permission_get_403_and_see_no_link(plan, client):
    account, nobody = populate(plan, "x"), staff("view_plan")

    for url in pages_of(account):
        assert (nobody.get(url).status_code, nobody.post(url).status_code) == (403, 403), url
        assert client.get(url).url.startswith("/admin/login/")
    for url in ("/admin/", f"{ADMIN}/", f"{ADMIN}/plan/"):
        assert DASHBOARD not in nobody.get(url).text
    assert DASHBOARD in staff("view_traffic", name="other").get("/admin/").text


def test_the_dashboard_alone_names_no_client_and_links_to_nothing_closed(plan):
    populate(plan, "Acme")
    viewer = staff("view_traffic")

    page = viewer.get(DASHBOARD).text

    assert "Most refused endpoints" in page
    assert not re.search("Acme|Open alerts|/csv/|/find/", page)
    assert viewer.get(f"{DASHBOARD}csv/").status_code == 403


def test_whoever_may_see_accounts_sees_their_use_but_nobody_elses(plan):
    account, viewer = populate(plan, "Acme"), staff("view_account")

    page = viewer.get(support(account.subject)).text

    assert "Over the limit" in page
    assert "Added account" not in page
    assert f'href="{DASHBOARD}"' not in page
    assert "No client matches" in viewer.get(f"{DASHBOARD}find/?q=192.0.2.1").text
    for url in (support("i192.0.2.1"), support(f"u{viewer.user.pk}", "csv"), DASHBOARD):
        assert viewer.get(url).status_code == 403


@pytest.mark.parametrize(
    ("granted", "allowed"),
    [("view_override", ()), ("change_account", ("reset", "plan")), ("add_override", ("raise",))],
)
def test_each_action_takes_its_permission(acme, granted, allowed):
    user, pro = staff("view_usage", granted), make_plan("9/day", slug="pro")
    page, recorded = user.get(support(acme.subject)).text, models.Change.objects.count()
    form = {"to": "200%", "seconds": 3600, "reason": "x", "plan": pro.pk}

    for action in ACTIONS:
        url = support(acme.subject, action)
        assert (url in page) == (action in allowed)
        answer = user.post(url, form)
        answer = user.post(url, filled(answer)) if effects(answer) else answer
        assert answer.status_code == (302 if action in allowed else 403)
    assert models.Change.objects.count() == recorded + len(allowed)


@pytest.mark.parametrize("use_tz", [True, False])
def test_local_numbers_and_times_leave_the_charts_whole(admin_client, plan, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"
    settings.USE_THOUSAND_SEPARATOR = True
    account = populate(plan, "Acme")

    with translation.override("de"):
        dashboard = admin_client.get(DASHBOARD).text
        client = admin_client.get(support(account.subject), {"at": "17:30"}).text

    assert "17:30 (Asia/Kolkata):" in client
    assert "1 request was refused" in client
    assert "Abmelden" in client
    assert not re.search(r' (x|y|y1|width|height|d)="[^"]*,', dashboard + client)
