"""What the pages show, and to whom."""

import copy
import csv
import io

import pytest
from django.contrib.auth.models import User

from ratelimits.models import Endpoint, Limit, Override, Usage
from ratelimits.reporting import periodic
from tests.admin.insight.pages import part, rows, words
from tests.portal.conftest import member_of
from tests.reporting.billing.books import go_to, grant, run_at, spend, tokens, utc
from tests.support.docs import example
from tests.support.policy import keyed_client, make_plan, statuses

HOME = "/account/api/"
PAGES = [f"{HOME}{page}" for page in ("", "meters/", "statements/", "statements/current/", "keys/")]

pytestmark = pytest.mark.usefixtures("clock")


def meters(client):
    return words(client.get(f"{HOME}meters/").text)


def test_meters_show_the_quota_then_credits_then_overage(acme, manager):
    grant(acme, 300)
    spend(acme, 1100)
    assert "Tokens per month 1,000 of 1,000 200 in credits left Overage of up to 500" in meters(
        manager
    )
    assert rows(manager.get(HOME), "credits")[0].startswith("300 tokens")
    spend(acme, 250)
    assert "1,000 of 1,000 50 in overage Overage of up to 500 Resets on Feb 1, 00:00" in meters(
        manager
    )


def test_a_distant_reset_has_its_year(acme, manager):
    acme.change_plan(make_plan(tokens("9000/year", algorithm="fixed_window"), slug="yearly"))
    spend(acme, 5)
    assert "Resets on Jan 1, 2032" in meters(manager)


def test_meters_keep_billed_overage_after_an_upgrade(acme, manager, clock):
    spend(acme, 1200)
    clock.advance(1)
    acme.change_plan(make_plan(tokens("2000/month", overage=500), slug="large"))
    assert "1,200 of 2,000 200 in overage" in meters(manager)


def test_meters_follow_overrides_and_hide_what_is_not_the_customers(acme, manager):
    Limit.objects.create(plan=acme.plan, rate="60/minute", burst=10)
    Limit.objects.create(plan=acme.plan, rate="777/hour", shadow=True)
    Limit.objects.create(plan=acme.plan, rate="888/week", per="everyone")
    Override.objects.create(account=acme, percent=200, reason="A noisy customer")
    acme.change_plan(make_plan(slug="team"), at=utc(2, 1))
    statuses(keyed_client(acme), 2)

    text = words(manager.get(HOME).text)
    assert "2 of 10" in text
    assert "2 of 20 A burst, refilled at 120 per minute" in text
    assert "You are on the Pro plan. You move to Team on Feb. 1, 2031." in text
    assert [hidden for hidden in ("777", "1,554", "888", "noisy") if hidden in text] == []


def test_the_chart_and_the_refusals_are_the_accounts_own_in_its_zone(
    acme, manager, stranger, clock
):
    acme.time_zone = "Asia/Kolkata"
    acme.save()
    statuses(keyed_client(acme, name="<b>sync"), 7)
    for units, label in enumerate(("a", "b", "c", "d", "<i>e"), 1):
        spend(acme, units * 10, label)
    clock.advance(120)
    periodic.run()

    page = manager.get(HOME)
    assert "Allowed 5 Refused 2 Shed 0" in words(page.text)
    (refusal,) = rows(page, "refusals")
    assert refusal.startswith("Jan 15, 17:30 Over the limit: 5/day <b>sync")
    for period in ("day", "month", "junk"):
        page = manager.get(HOME, {"meter": "tokens", "period": period})
        assert "<i>e 50 d 40 c 30 All others 30" in words(page.text)
    other = words(stranger.get(HOME, {"meter": "tokens"}).text)
    assert "Tokens 0" in other.title()
    assert "Nothing was refused" in other


def test_statements_are_listed_shown_and_downloaded(acme, manager, stranger):
    grant(acme, 300)
    spend(acme, 1400, "=large")
    run_at(1, 20)
    go_to(2, 1, 0, 5)  # January has ended, and is not closed yet
    spend(acme, 7, "items")
    assert rows(manager.get(PAGES[3]), "lines")[-1] == "items 7"
    assert ["Open" in row for row in rows(manager.get(PAGES[2]), "statements")] == [True, True]
    run_at(2, 1, 1)

    february, january = rows(manager.get(PAGES[2]), "statements")
    assert ("Open" in february, "7 tokens" in february) == (True, True)
    assert january.startswith("2031-01-01 \u2013 2031-01-31 Closed")
    url = f"{HOME}statements/{acme.statements.get(closed=True).pk}"
    assert rows(manager.get(f"{url}/"), "lines")[-2:] == [
        "Tokens 1,400 1,000 300 100",
        "=large 1,400",
    ]
    download = manager.get(f"{url}.csv")
    assert download["Content-Disposition"] == 'attachment; filename="acme-2031-01-01.csv"'
    line = list(csv.DictReader(io.StringIO(download.content.decode("utf-8-sig"))))[-1]
    assert [line[name] for name in ("meter", "used", "overage")] == ["tokens", "1400", "100"]
    assert [stranger.get(url + end).status_code for end in ("/", ".csv")] == [404, 404]


def test_a_spent_quota_shuts_nobody_out_and_looking_counts_as_nothing(acme, manager, clock):
    assert statuses(manager, 6)[-1] == 429
    assert {manager.get(url).status_code for url in PAGES} == {200}
    assert "no-store" in manager.get(HOME)["Cache-Control"]
    clock.advance(120)
    periodic.run()
    assert acme.statement().lines["requests"].used == 5
    assert set(Usage.objects.values_list("endpoint", flat=True)) == {"lookup"}


def test_only_members_get_in(acme, client):
    assert client.get(HOME)["Location"] == f"/login/?next={HOME}"
    client.force_login(User.objects.create_superuser("root"))
    assert {client.get(url).status_code for url in PAGES} == {403}
    assert "Acme" not in client.get(HOME).text


def signs_in_keys(get_response):
    def middleware(request):
        request.user = User.objects.get(username="ann")
        return get_response(request)

    return middleware


def test_a_key_is_no_way_in_even_where_the_site_signs_its_user_in(acme, manager, settings):
    Endpoint.objects.create(match="/account/*", scopes="keys:manage")
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.signs_in_keys"]
    keyed = keyed_client(acme, user=manager.user, scopes="keys:manage")
    assert {keyed.get(url).status_code for url in PAGES} == {403}
    assert keyed.post(f"{HOME}keys/{keyed.key.pk}/revoke/").status_code == 403
    assert manager.get(HOME).status_code == 200


def test_one_members_flood_stops_only_them(acme, manager, monkeypatch):
    monkeypatch.setattr("ratelimits.portal.pages.RATE", "2/minute")
    assert statuses(member_of(acme, "bob"), 3, PAGES[4]) == [200, 200, 429]
    assert manager.get(HOME).status_code == 200


def test_the_pages_open_while_redis_is_down(acme, manager, own_redis, configure):
    key = keyed_client(acme).key
    Limit.objects.create(key=key, rate="2/day")
    configure(ON_OUTAGE="refuse")
    own_redis.kill()
    assert "Live use cannot be shown" in meters(manager)
    assert {manager.get(url).status_code for url in [*PAGES, f"{HOME}keys/{key.pk}/"]} == {200}


def test_the_site_replaces_the_base_template(manager, settings, tmp_path):
    (tmp_path / "ratelimits/portal").mkdir(parents=True)
    (tmp_path / "ratelimits/portal/base.html").write_text(
        example("portal", "Your own look", "html")
    )
    (tmp_path / "base.html").write_text('<main id="ours">{% block content %}{% endblock %}</main>')
    templates = copy.deepcopy(settings.TEMPLATES)
    templates[0]["DIRS"] = [tmp_path]
    settings.TEMPLATES = templates
    inside = part(manager.get(HOME), "ours")
    assert ("portal.css" in inside, "Right now" in inside) == (True, True)
