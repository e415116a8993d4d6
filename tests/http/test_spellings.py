"""A row for a path covers the other paths that reach its view."""

import pytest
from django.http import HttpResponse
from django.urls import include, path, re_path
from rest_framework.decorators import action, api_view
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.urlpatterns import format_suffix_patterns
from rest_framework.viewsets import ViewSet

from ratelimits.http.site.catalog import site_urls
from ratelimits.models import Endpoint
from ratelimits.policy import live
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


class Reports(ViewSet):
    def retrieve(self, request, pk, format=None):
        return Response()

    @action(detail=False)
    def export(self, request, format=None):
        return Response()

    @action(detail=True)
    def pages(self, request, pk, format=None):
        return Response()


@api_view()
def item(request, pk, format=None):
    return Response()


def page(request, *args, **kwargs):
    return HttpResponse()


router = DefaultRouter()
router.register("reports", Reports, "report")
twice = [path("status/", page, name="status")]
urlpatterns = [
    path("api/", include(router.urls)),
    path("v2/", include(router.urls)),
    *format_suffix_patterns([path("items/<int:pk>/", item)]),
    re_path(r"^open-ended", page),
    re_path(r"^100%/(\d+)/?x?$", page),
    path("inside/", include(twice)),
    path("outside/", include(twice)),
    path("other/", page, name="other"),
]


@pytest.mark.parametrize(
    ("match", "url"),
    [
        ("/api/reports/export/", "/api/reports/export.json"),
        ("/api/reports/export/", "/api/reports/export.json/"),
        ("/api/reports/export/", "/v2/reports/export.json"),
        ("/v2/reports/export/", "/api/reports/export/"),
        ("/api/reports/*/pages/", "/api/reports/7/pages.json"),
        ("/api/reports/export.json", "/api/reports/export/"),
        ("/api/reports/export.csv", "/api/reports/export.json"),
        ("/api/reports/export.*", "/v2/reports/export/"),
        ("/items/*.json", "/items/7/"),
        ("/items/*/", "/items/7.json"),
        ("/items/7/", "/items/007/"),
        ("/open-ended", "/open-ended-and-more"),
        ("/100%25/5/", "/100%25/5/x"),
    ],
)
def test_a_spelling_has_the_rows_scope_and_cost(match, url, client):
    Endpoint.objects.create(match="/*", cost=2)
    Endpoint.objects.create(match=match, cost=100, scopes=["export"])
    keyed = keyed_client(make_account(make_plan("1000/hour")), scopes=["export"])
    assert statuses(client, 1, url) == [401]
    assert keyed.get(url)["RateLimit-Remaining"] == "900"


@pytest.mark.parametrize(
    ("row", "url"),
    [
        ({"match": "/api/reports/export/", "cost": 100}, "/api/reports/7.json"),
        ({"match": "/items/7/", "cost": 100}, "/items/8.json"),
        ({"match": "/api/reports/export.json", "exempt": True}, "/api/reports/export/"),
        ({"match": "/other.json", "cost": 100}, "/other/"),
        ({"match": "/inside/status/", "cost": 100}, "/other/"),
        ({"match": "/inside/status/", "exempt": True}, "/outside/status/"),
        ({"match": "/inside/*", "cost": 0}, "/outside/status/"),
    ],
)
def test_what_is_no_mere_spelling_keeps_its_own_cost(row, url, client):
    Endpoint.objects.create(**row)
    make_plan("1000/hour", default_for="anonymous")
    assert client.get(url)["RateLimit-Remaining"] == "999"


def test_the_site_is_described_as_it_is_enforced():
    Endpoint.objects.create(match="/api/reports/*/pages/", cost=100)
    pages = [url for url in site_urls() if url.title == "report-pages"]
    assert [url.route(live.policy().current(), "GET").cost for url in pages] == [100] * 4


def test_each_format_may_have_a_cost_of_its_own(client):
    make_plan("1000/hour", default_for="anonymous")
    Endpoint.objects.create(match="/api/reports/export/", cost=5)
    Endpoint.objects.create(match="/api/reports/export.csv", cost=100)
    assert client.get("/api/reports/export/")["RateLimit-Remaining"] == "995"
    assert client.get("/api/reports/export.json")["RateLimit-Remaining"] == "990"


def test_a_spelling_may_have_a_cost_of_its_own_but_keeps_the_scope(client):
    Endpoint.objects.create(match="/api/reports/export/", cost=100, scopes=["export"])
    Endpoint.objects.create(match="/v2/reports/export", cost=5)
    keyed = keyed_client(make_account(make_plan("1000/hour")), scopes=["export"])
    assert statuses(client, 1, "/v2/reports/export/") == [401]
    assert keyed.get("/v2/reports/export/")["RateLimit-Remaining"] == "995"
