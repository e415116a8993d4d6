import itertools

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import caches
from django.http import JsonResponse
from django.test import AsyncClient, Client
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_page
from rest_framework.authtoken.models import Token
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits.decorators import key_required, rate_limit
from tests.support.policy import keyed_client, make_account, make_plan

pytestmark = pytest.mark.django_db
OURS = "ratelimits.middleware.RateLimitMiddleware"
UPDATE = "django.middleware.cache.UpdateCacheMiddleware"
FETCH = "django.middleware.cache.FetchFromCacheMiddleware"
runs = itertools.count()


def content(request):
    key = getattr(request, "auth", None)
    return {"for": getattr(key, "name", None) or request.user.get_username(), "run": next(runs)}


def plain(request):
    return JsonResponse(content(request))


async def in_async(request):
    return JsonResponse(
        {"for": getattr(getattr(request, "auth", None), "name", ""), "run": next(runs)}
    )


class Api(APIView):
    def get(self, request):
        return Response(content(request))


@pytest.fixture(autouse=True)
def _pages(settings, clock):
    pages = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "pages"}
    settings.CACHES = {**settings.CACHES, "pages": pages}
    settings.CACHE_MIDDLEWARE_ALIAS = "pages"
    caches["pages"].clear()


def cached(view):
    return cache_page(600, cache="pages")(view)


def tenants():
    make_plan("3/hour", slug="anonymous", default_for="anonymous")
    return [
        keyed_client(make_account(make_plan(rate, slug=name), name), name=name, expires_at=None)
        for name, rate in (("acme", "4/hour"), ("zeta", "5/hour"))
    ]


@pytest.fixture
def build(settings, mount, without_middleware):
    def site(view, guard, cache):
        options = {"throttle_classes": ()} if guard == "middleware" else {}
        if view != "drf":
            func = plain if view == "plain" else in_async
        elif cache in ("get", "dispatch"):
            func = method_decorator(cached, cache)(type("Cached", (Api,), {})).as_view(**options)
        else:
            func = Api.as_view(**options)
        mount(path("page/", cached(func) if cache == "outside" else func))
        if guard == "throttle":
            without_middleware()
        if cache.startswith("site"):
            settings.MIDDLEWARE = [UPDATE, *settings.MIDDLEWARE, FETCH]
        if cache == "site, ours last":
            settings.MIDDLEWARE = [*(m for m in settings.MIDDLEWARE if m != OURS), OURS]

    return site


SITES = [
    *itertools.product(["plain", "async"], ["middleware"], ["outside", "site", "site, ours last"]),
    *itertools.product(
        ["drf"], ["middleware", "throttle", "both"], ["outside", "dispatch", "get", "site"]
    ),
    *itertools.product(["drf"], ["middleware", "both"], ["site, ours last"]),
]


@pytest.mark.parametrize("anonymous_first", [False, True])
@pytest.mark.parametrize("site", SITES, ids="-".join)
def test_each_caller_gets_its_own_cached_body_and_live_budget(build, site, anonymous_first):
    build(*site)
    acme, zeta = tenants()
    callers = [(acme, "acme", 4), (zeta, "zeta", 5), (Client(), "", 3)]
    bodies = {}
    for used in range(1, 7):
        for client, name, amount in callers[:: -1 if anonymous_first else 1]:
            response = client.get("/page/")
            assert response["RateLimit-Limit"] == str(amount)
            assert response["RateLimit-Remaining"] == str(max(amount - used, 0))
            if used > amount:
                assert (response.status_code, response["Cache-Control"]) == (429, "no-store")
                assert response.json()["error"]["code"] == "rate_limit_exceeded"
                continue
            assert response.json()["for"] == name
            assert response.json() == bodies.setdefault(name, response.json()), "not cached"
            assert ("private" in response["Cache-Control"]) == bool(name)
            assert "max-age=600" in response["Cache-Control"]
            assert "X-API-Key" in response["Vary"]
    assert not any(b"RateLimit-" in copy for copy in caches["pages"]._cache.values())


@pytest.mark.parametrize("site", SITES, ids="-".join)
def test_a_revoked_key_gets_no_cached_page_and_its_secret_is_not_cached(build, site):
    build(*site)
    acme, _ = tenants()
    assert acme.get("/page/").status_code == 200
    kept = repr(caches["pages"]._cache)
    assert "acme" in kept and acme.secret not in kept
    acme.key.revoke()
    assert acme.get("/page/").status_code == 401
    disguised = Client(headers={"Authorization": acme.secret}).get("/page/")
    assert "acme" not in disguised.text


@pytest.mark.parametrize("guard", ["throttle", "both"])
@pytest.mark.parametrize("cache", ["outside", "site"])
def test_a_hit_is_charged_to_drfs_user_outside_paths_too(
    build, configure, django_user_model, guard, cache
):
    configure(PATHS=["/api/"])
    build("drf", guard, cache)
    make_plan("2/hour", default_for="users")
    token = Token.objects.create(user=django_user_model.objects.create_user("ann"))
    client = Client(headers={"Authorization": f"Token {token.key}"})
    first, second, third = (client.get("/page/") for _ in range(3))
    assert first.json() == second.json() and third.status_code == 429


@pytest.mark.parametrize("cache", ["outside", "site", "site, ours last"])
def test_under_asgi(build, cache):
    build("async", "middleware", cache)
    headers = {"X-API-Key": tenants()[0].secret}
    get = async_to_sync(AsyncClient().get)
    responses = [get("/page/", headers=headers) for _ in range(5)]
    assert [r["RateLimit-Remaining"] for r in responses] == list("32100")
    assert len({r.content for r in responses[:4]}) == 1 and responses[4].status_code == 429


class Page(View):
    def get(self, request):
        return plain(request)


def on_method(*decorators):
    """The first is the outermost."""
    page = type("Decorated", (Page,), {})
    for decorator in reversed(decorators):
        method_decorator(decorator, "get")(page)
    return page.as_view()


def in_ninja(guard):
    from ninja import NinjaAPI
    from ninja.decorators import decorate_view

    api = NinjaAPI()
    api.get("/")(decorate_view(cached)(guard(lambda request: content(request))))
    return next(url.callback for url in api.urls[0] if url.name == "<lambda>")


DECORATED = {
    "above": lambda guard: guard(cached(plain)),
    "below": lambda guard: cached(guard(plain)),
    "async above": lambda guard: guard(cached(in_async)),
    "async below": lambda guard: cached(guard(in_async)),
    "between": lambda guard: rate_limit("9/day")(cached(guard(plain))),
    "two below": lambda guard: cached(rate_limit("9/day")(guard(plain))),
    "method above": lambda guard: on_method(guard, cached),
    "method below": lambda guard: on_method(cached, guard),
    "drf": lambda guard: cached(guard(Api.as_view(throttle_classes=()))),
    "ninja": in_ninja,
}


@pytest.mark.parametrize("middleware", [True, False])
@pytest.mark.parametrize("shape", DECORATED)
def test_a_hit_is_charged_to_a_decorator(mount, without_middleware, shape, middleware):
    mount(path("page/", DECORATED[shape](rate_limit("2/hour", per="key"))))
    middleware or without_middleware()
    miss, hit, refused = map(tenants()[1].get, ["/page/"] * 3)
    assert miss.content == hit.content and "private" in hit["Cache-Control"]
    assert (hit["RateLimit-Remaining"], refused.status_code) == ("0", 429)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("site_wide", [True, False])
def test_key_required_alone_gives_a_revoked_key_no_cached_page(
    mount, without_middleware, settings, configure, site_wide, enabled
):
    view = key_required()(plain)
    mount(path("page/", view if site_wide else cached(view)))
    without_middleware()
    settings.MIDDLEWARE = (
        [UPDATE, *settings.MIDDLEWARE, FETCH] if site_wide else settings.MIDDLEWARE
    )
    configure(ENABLED=enabled)
    acme, _ = tenants()
    assert acme.get("/page/").json() == acme.get("/page/").json()
    acme.key.revoke()
    assert acme.get("/page/").status_code == 401


def test_keys_keep_their_own_copies_with_the_limiter_off(build, configure):
    configure(ENABLED=False)
    build("drf", "both", "outside")
    callers = [Client(), *tenants()] * 2
    assert [c.get("/page/").json()["for"] for c in callers] == ["", "acme", "zeta"] * 2
