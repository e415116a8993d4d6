import asyncio
from collections import defaultdict

import pytest
from django.http import HttpResponse
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework import viewsets
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits.decorators import cost, exempt, rate_limit
from ratelimits.models import Endpoint
from ratelimits.policy import limits
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


def shapes(decorator):
    """The same decorator on every shape of view."""

    @decorator
    def function(request):
        return HttpResponse()

    @decorator
    async def coroutine(request):
        return HttpResponse()

    @decorator
    class Whole(View):
        def get(self, request):
            return HttpResponse()

    @decorator
    class WholeAsync(View):
        async def get(self, request):
            return HttpResponse()

    class Method(View):
        @decorator
        def get(self, request):
            return HttpResponse()

    @method_decorator(decorator, name="dispatch")
    class Adapted(View):
        def get(self, request):
            return HttpResponse()

    @api_view()
    @decorator
    def inner(request):
        return Response()

    @decorator
    @api_view()
    def outer(request):
        return Response()

    @decorator
    @api_view()
    @throttle_classes([])
    def unthrottled(request):
        return Response()

    @decorator
    class Api(APIView):
        def get(self, request):
            return Response()

    class Set(viewsets.ViewSet):
        @decorator
        def list(self, request):
            return Response()

    classes = {cls.__name__: cls.as_view() for cls in (Whole, WholeAsync, Method, Adapted, Api)}
    functions = {f.__name__: f for f in (function, coroutine)}
    drf = {"inner": inner, "outer": outer, "unthrottled": unthrottled}
    return {**functions, **classes, **drf, "Set": Set.as_view({"get": "list"})}


def ok(request):
    return HttpResponse()


DECORATORS = {"limit": rate_limit("2/minute"), "cost": cost(10), "exempt": exempt}
SHAPES = list(shapes(exempt))
urlpatterns = [
    path(f"{kind}/{name}", view, name=f"{kind}-{name}")
    for kind, decorator in DECORATORS.items()
    for name, view in shapes(decorator).items()
] + [
    path("ok", ok),
    path("posts", rate_limit("1/minute", per="ip", methods=["post"])(ok)),
    path("team", rate_limit("1/minute", per=lambda request: request.GET.get("team"))(ok)),
    path("group/a", rate_limit("1/minute", group="sms")(lambda request: HttpResponse())),
    path("group/b", rate_limit("1/minute", group="sms")(ok)),
    path("stacked", rate_limit("3/minute", per="everyone")(rate_limit("1/minute", per="ip")(ok))),
    path("page", cost(lambda request: request.GET["size"])(ok), name="page"),
    path("batch", api_view(["POST"])(cost(lambda r: len(r.data))(lambda r: Response(r.data)))),
]


@pytest.fixture
def alone(settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]


@pytest.mark.parametrize("shape", SHAPES)
def test_rate_limit_works_alone(shape, alone, client):
    assert statuses(client, 2, f"/limit/{shape}") == [200, 200]
    refused = client.get(f"/limit/{shape}")
    assert (refused.status_code, refused["RateLimit-Limit"]) == (429, "2")
    assert refused.json()["error"]["message"] == "Limit of 2 requests/minute exceeded."
    assert statuses(client, 1, f"/limit/{shape}", REMOTE_ADDR="203.0.113.1") == [200]


@pytest.mark.parametrize("shape", SHAPES)
def test_with_a_plan_each_limit_is_charged_once_and_the_strictest_shows(shape, redis_server):
    client = keyed_client(make_account(make_plan("10/minute")))
    client.get("/ok")
    before = redis_server.calls()
    first = client.get(f"/limit/{shape}")
    assert (first["RateLimit-Limit"], first["RateLimit-Remaining"]) == ("2", "1")
    assert redis_server.calls() - before == (2 if shape == "Adapted" else 1)
    assert statuses(client, 3, f"/limit/{shape}") == [200, 429, 429]
    assert client.get("/ok")["RateLimit-Remaining"] == "6"


@pytest.mark.parametrize("shape", SHAPES)
def test_cost_and_exempt_are_found(shape, client):
    make_plan("100/hour", default_for="anonymous")
    assert "RateLimit-Limit" not in client.get(f"/exempt/{shape}")
    assert client.get(f"/cost/{shape}")["RateLimit-Remaining"] == "90"
    Endpoint.objects.create(match=f"cost-{shape}", cost=3)
    assert client.get(f"/cost/{shape}")["RateLimit-Remaining"] == "87"


@pytest.mark.parametrize("shape", ["inner", "outer", "unthrottled", "Api"])
def test_a_decorator_knows_users_that_only_drf_knows(shape, alone, client, django_user_model):
    for name in ("ann", "bob"):
        token = Token.objects.create(user=django_user_model.objects.create(username=name))
        got = statuses(client, 3, f"/limit/{shape}", HTTP_AUTHORIZATION=f"Token {token.key}")
        assert got == [200, 200, 429]


def test_views_have_budgets_of_their_own_unless_grouped(client):
    assert [statuses(client, 3, f"/limit/{shape}") for shape in SHAPES] == [[200, 200, 429]] * len(
        SHAPES
    )
    assert statuses(client, 1, "/group/a") + statuses(client, 1, "/group/b") == [200, 429]


def test_counts_are_kept_under_the_names_that_the_first_release_gave_them(redis_server, rf):
    """The expected keys are those that version 0.1.0 wrote for these views."""

    def view(request):
        return HttpResponse()

    view.__module__ = "shop.views"
    pers = [lambda request: request.GET.get("team"), lambda request: request.GET.get("room")]
    for per in pers:
        per.__module__ = "shop.views"
        rate_limit("1/day", per=per)(view)(rf.get("/?team=a&room=a"))
    assert set(redis_server.client.keys("*{xa}*")) == {
        b"rl:{xa}:d3622c1b381",
        b"rl:{xa}:d561cff46ba",
    }


@pytest.mark.parametrize("per", ["account", "ip", lambda request: "one"])
@pytest.mark.parametrize("rates", [("5/hour", "5/day", "5/hour"), ("5/day", "5/minute", "5/week")])
def test_a_new_period_in_a_new_release_refunds_nothing(host, clock, rf, monkeypatch, per, rates):
    served = []
    for rate in rates:
        monkeypatch.setattr(limits, "_declared", defaultdict(set))  # as in a new process
        view = rate_limit(rate, per=per)(ok)
        served += [view(rf.get("/")).status_code for _ in range(2)]
    assert served == [200] * 5 + [429]


def test_periods_that_are_declared_side_by_side_take_nothing_from_each_other(clock, rf):
    views = [rate_limit(rate, group="mixed")(ok) for rate in ("2/hour", "2/day")]
    assert [view(rf.get("/")).status_code for view in views * 3] == [200] * 4 + [429] * 2


def test_method_decorator_loses_no_cost_above_another_decorator(client, urls):
    class Search(View):
        @method_decorator(cost(10))
        @method_decorator(rate_limit("1000/hour"))
        def get(self, request):
            return HttpResponse()

    urls(path("search", Search.as_view()))
    make_plan("100/hour", default_for="anonymous")
    assert client.get("/search")["RateLimit-Remaining"] == "90"


def test_methods_and_a_callable_subject(client):
    assert statuses(client, 2, "/posts") == [200, 200]
    assert [client.post("/posts").status_code for _ in range(2)] == [200, 429]
    assert [client.get(f"/team?team={team}").status_code for team in "aab"] == [200, 429, 200]


def test_stacked_decorators_are_all_or_nothing_even_without_a_url(rf):
    view = urlpatterns[-3].callback
    addresses = ["203.0.113.1"] * 4 + ["203.0.113.2", "203.0.113.3", "203.0.113.4"]
    got = [view(rf.get("/", REMOTE_ADDR=address)).status_code for address in addresses]
    assert got == [200, 429, 429, 429, 200, 200, 429]


def test_an_async_view_under_asgi(transactional_db, async_client):
    async def calls():
        return [(await async_client.get("/limit/coroutine")).status_code for _ in range(3)]

    assert asyncio.run(calls()) == [200, 200, 429]


@pytest.mark.parametrize(
    ("query", "charged"),
    [
        ("size=25", 25),
        ("size=2.5", 3),
        ("size=0", 0),
        ("size=-50", 4),
        ("size=nan", 4),
        ("size=x", 4),
        ("", 4),
    ],
)
def test_a_computed_cost_never_adds_budget(query, charged, client):
    make_plan("100/hour", default_for="anonymous")
    Endpoint.objects.create(match="page", cost=4)
    client.get(f"/page?{query}")
    assert client.get("/ok")["RateLimit-Remaining"] == str(99 - charged)


def test_a_huge_computed_cost_is_refused(client):
    make_plan("100/hour", default_for="anonymous")
    assert statuses(client, 1, "/page?size=1e999999") + statuses(client, 1, "/page?size=inf") == [
        403,
        403,
    ]


def test_a_cost_can_read_drfs_data(client):
    make_plan("100/hour", default_for="anonymous")
    response = client.post("/batch", [1, 2, 3], "application/json")
    assert (response.json(), response["RateLimit-Remaining"]) == ([1, 2, 3], "97")
    assert client.post("/batch", "[1,", "application/json").status_code == 400


@pytest.mark.parametrize(
    "declare",
    [
        lambda: rate_limit("100 pre day"),
        lambda: rate_limit(),
        lambda: rate_limit("1/s", per="tenant"),
        lambda: rate_limit("1/s", methods=["FETCH"]),
        lambda: cost(-1),
    ],
)
def test_a_bad_declaration_fails_at_once(declare):
    with pytest.raises(ValueError):
        declare()
