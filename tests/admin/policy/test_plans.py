import re

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.http import HttpResponse
from django.urls import include, path, re_path

from ratelimits.admin.policy.evidence import peaks
from ratelimits.decorators import cost
from ratelimits.http.site.coverage import coverable
from ratelimits.models import Change, Endpoint, Limit, Plan
from ratelimits.reporting import periodic
from tests.admin.pages import ADMIN, errors, submit, told
from tests.support.policy import keyed_client, make_plan, statuses


def view(request, **kwargs):
    return HttpResponse()


@cost(40)
def export(request):
    return HttpResponse()


api = [
    path("reports/<int:pk>/", view, name="report-detail"),
    path("export/", export, name="export"),
]
urlpatterns = [
    path("admin/", admin.site.urls),
    path("v1/", include((api, "api"))),
    path("orgs/<slug:org>/hooks/", view),
    path("files/<path:name>", view, name="file"),
    re_path(r"^legacy/", view, name="legacy"),
    *i18n_patterns(path("about/", view, name="about")),
]
own_urls = pytest.mark.urls(__name__)


def test_a_new_plan_is_saved_with_its_limits_and_reads_back_in_words(admin_client):
    limits = [
        {"rate": "200 per min", "burst": 50},
        {"rate": "1m/month", "meter": "Tokens", "per": "key"},
        {"rate": "5/s", "shadow": "on", "max_delay": 1.5},
    ]
    page = submit(admin_client, "plan/add/", {"limits": limits}, name="Pro", slug="pro")

    assert "added successfully" in told(page)
    for html in (page.text, admin_client.get(f"{ADMIN}/plan/{Plan.objects.get().pk}/change/").text):
        assert "bursts of 50, then 200 a minute" in html
        assert "1,000,000 tokens a month, per key" in html
        assert "5 a second, held for up to 1.5 s, in shadow" in html


def test_an_edited_limit_is_enforced_and_recorded_with_its_author(admin_client, acme):
    client = keyed_client(acme)
    assert statuses(client, 1) == [200]
    Change.objects.all().delete()

    submit(admin_client, f"plan/{acme.plan_id}/change/", **{"limits-0-rate": "2/minute"})

    assert statuses(client, 2) == [200, 429]
    change = Change.objects.get()
    assert change.author == "admin"
    assert change.summary == "limit 2 a minute [Basic] (rate: 3/minute → 2/minute)"


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ([{"rate": "100 pre day"}], "not a usable rate"),
        ([{"burst": 5}], "required"),
        ([{"rate": "3 concurrent", "burst": 5}], "takes no burst"),
        ([{"rate": "5/s", "burst": 10**30}], "less than or equal"),
        ([{"rate": "5/s", "max_delay": "nan"}], "Enter a number"),
        ([{"rate": "5/s", "per": "name"}], "account name field"),
        ([{"rate": "5/minute"}, {"rate": "9/60s"}], "already counts the same thing"),
        ([{"rate": f"5/{n + 1}s"} for n in range(51)], "at most 50 limits"),
    ],
)
def test_bad_limits_on_an_unsaved_plan_are_form_errors(admin_client, limits, cause):
    page = submit(admin_client, "plan/add/", {"limits": limits}, name="Pro", slug="pro")

    assert cause in errors(page)
    assert not Plan.objects.exists()


def test_an_error_in_an_inline_is_told_in_the_wide_row_above_it(admin_client, acme):
    page = submit(admin_client, f"plan/{acme.plan_id}/change/", **{"limits-0-rate": "2 pre day"})

    assert re.search(r'<td colspan="\d+"><ul [^>]*><li>Rate: &quot;2 pre day', page.text)


def test_limits_may_trade_places_or_replace_a_deleted_one(admin_client):
    plan = make_plan("5/minute", "50/hour")
    page = f"plan/{plan.pk}/change/"

    told(submit(admin_client, page, **{"limits-0-rate": "60/hour", "limits-1-rate": "6/minute"}))
    told(submit(admin_client, page, **{"limits-0-rate": "7/minute", "limits-1-DELETE": "on"}))

    assert [limit.rate for limit in plan.limits.all()] == ["7/minute"]


def test_the_same_rate_may_be_on_a_plan_and_on_one_of_its_endpoints(admin_client):
    plan, endpoint = make_plan("5/minute"), Endpoint.objects.create(match="report")
    row = {"rate": "2/minute", "endpoint": endpoint.pk}

    told(submit(admin_client, f"plan/{plan.pk}/change/", {"limits": [row]}))

    assert endpoint.limits.get().plan == plan


def test_a_limit_that_only_save_refuses_is_a_form_error_that_keeps_the_input(admin_client):
    Limit.objects.create(rate="5/minute")

    page = submit(admin_client, "limit/add/", rate="77/minute")

    assert "already counts the same thing" in errors(page)
    assert 'value="77/minute"' in page.text
    assert Limit.objects.count() == 1


def test_a_limit_broken_behind_the_models_back_can_be_mended(admin_client):
    plan = make_plan("5/minute")
    Limit.objects.update(rate="nonsense")

    told(submit(admin_client, "limit/add/", rate="9/hour", plan=plan.pk))
    told(submit(admin_client, f"plan/{plan.pk}/change/", **{"limits-0-rate": "6/minute"}))

    assert [limit.rate for limit in plan.limits.all()] == ["6/minute", "9/hour"]


def test_two_plans_cannot_be_the_same_default(admin_client):
    make_plan(default_for="anonymous")

    page = submit(admin_client, "plan/add/", name="Pro", slug="pro", default_for="anonymous")

    assert "already exists" in errors(page)


def test_a_new_endpoint_takes_a_limit_per_account_named(admin_client):
    limits = {"limits": [{"rate": "3/hour", "per": "name"}]}
    fields = {"match": "login", "method": "POST", "scopes": "B, a"}

    assert "name field" in errors(submit(admin_client, "endpoint/add/", limits, **fields))
    told(submit(admin_client, "endpoint/add/", limits, name_field="email", **fields))

    endpoint = Endpoint.objects.get()
    assert (endpoint.scopes, endpoint.limits.get().per) == (["a", "b"], "name")
    page = submit(admin_client, f"endpoint/{endpoint.pk}/change/", name_field="")
    assert "Delete those first" in errors(page)
    assert 'value="a b"' in page.text


def test_saving_an_endpoint_names_the_plans_that_the_limiter_refuses_for_good(admin_client, acme):
    make_plan({"rate": "1000/minute", "burst": 2}, slug="bursty")
    make_plan({"rate": "1/minute", "meter": "requests"}, "4/hour", slug="exact")
    make_plan({"rate": "1/minute", "shadow": True}, "1 concurrent", slug="shadowed")

    said = told(submit(admin_client, "endpoint/add/", match="report", cost=4))

    assert "“Basic” can never afford report: it costs 4, and the limit “3 a minute”" in said
    assert "“Bursty” can never afford report" in said
    for plan in Plan.objects.all():
        acme.plan = plan
        acme.save()
        refused = statuses(keyed_client(acme), 1, "/api/report/") == [403]
        assert refused == (f"“{plan.name}”" in said) == (plan.slug in ("basic", "bursty"))


@own_urls
def test_saving_a_plan_names_the_endpoints_and_coded_costs_that_it_cannot_afford(admin_client):
    plan, _ = make_plan("100/hour"), make_plan("1/hour", slug="other")
    Endpoint.objects.create(match="file", cost=50)
    Endpoint.objects.create(match="about", cost=500, exempt=True)
    page = f"plan/{plan.pk}/change/"

    assert "never afford" not in told(submit(admin_client, page))
    said = told(submit(admin_client, page, **{"limits-0-rate": "30/hour"}))
    assert said.count("never afford") == 2
    assert "afford file: it costs 50" in said
    assert "afford api:export: it costs 40" in said

    Endpoint.objects.create(match="/v1/export/", cost=30)
    assert "export" not in told(submit(admin_client, page))


def test_saving_a_limit_for_every_plan_warns_too(admin_client):
    make_plan()
    Endpoint.objects.create(match="report", cost=4)

    assert "“Basic” can never afford" in told(submit(admin_client, "limit/add/", rate="3/second"))


@own_urls
def test_the_sites_url_names_are_offered_but_not_the_admins(admin_client):
    html = admin_client.get(f"{ADMIN}/endpoint/add/").text

    assert '<option value="api:report-detail">/v1/reports/*/</option>' in html
    assert '<option value="/orgs/*/hooks/">' in html
    assert '<option value="admin:' not in html


@own_urls
@pytest.mark.parametrize(
    ("match", "found"),
    [
        *[(name, True) for name in ("api:report-detail", "report-detail", "api:report-*", "*")],
        *[(path, True) for path in ("/v1/*", "/v1/export", "/v1/reports/7/", "/orgs/acme/*")],
        *[(path, True) for path in ("/files/a/b.txt", "/legacy/x/y", "/about/", "/fr/about/")],
        *[(name, False) for name in ("report-list", "v2:report-*", "admin:index")],
        *[(path, False) for path in ("/v2/*", "/v1/reports/", "/orgs/a/b/hooks/", "/admin/x/")],
    ],
)
def test_what_an_endpoint_matches(match, found):
    assert bool(coverable().matching(match)) is found


def test_an_endpoint_that_matches_nothing_is_saved_and_flagged(admin_client):
    page = submit(admin_client, "endpoint/add/", match="lookup")
    assert "matches none" not in told(page)
    assert "Matches no URL" not in page.text

    page = submit(admin_client, "endpoint/add/", match="lokup")
    assert "“lokup” matches none of this site's URLs" in told(page)
    assert page.text.count("Matches no URL") == 1


def test_a_cost_on_an_exempt_endpoint_is_said_not_to_apply(admin_client):
    page = submit(admin_client, "endpoint/add/", match="lookup", exempt="on", cost=5)
    assert "its cost and limits do not apply" in told(page)


def test_clients_peak_use_is_shown_beside_each_limit(admin_client, acme):
    page = f"{ADMIN}/plan/{acme.plan_id}/change/"
    assert "p95" not in admin_client.get(page).text
    statuses(keyed_client(acme), 1)
    periodic.run()

    rows = admin_client.get(page).text.split('<tr class="form-row has_original"')[1:]

    for row, limit in zip(rows, acme.plan.limits.all(), strict=True):
        assert str(limit) in row
        assert peaks(acme.plan)[limit.pk] in row


def test_an_overruled_endpoint_says_by_which(admin_client):
    Endpoint.objects.create(match="/api/lookup/")
    Endpoint.objects.create(match="/api/*")

    page = submit(admin_client, "endpoint/add/", match="lookup")

    assert "“lookup” is overruled by “/api/lookup/” on every URL" in told(page)
    assert page.text.count("Overruled by “/api/lookup/”") == 1
    assert '/api/report/, /api/private/ <div class="quiet">Elsewhere overruled by' in page.text
