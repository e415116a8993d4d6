"""No patch acts while limits are off, and one whose target has moved is reported."""

import pickletools

import pytest
from django.contrib import auth
from django.core import checks
from django.core.cache import caches
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import path
from django.views.decorators.cache import cache_page

from ratelimits.patches import PATCHES
from tests.support.policy import keyed_client, make_account, make_plan


@pytest.fixture
def pages(settings):
    pages = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "patches"}
    settings.CACHES = {**settings.CACHES, "pages": pages}
    settings.CACHE_MIDDLEWARE_ALIAS = "pages"
    caches["pages"].clear()
    return caches["pages"]


def test_all_are_installed_once_the_middleware_is_loaded():
    WSGIHandler()
    assert len(PATCHES) >= 5 and all(patch.is_installed() for patch in PATCHES)


def test_switched_off_the_cache_and_cors_are_as_without_us(
    db, pages, mount, client, configure, settings
):
    mount(path("page/", cache_page(60, cache="pages")(lambda request: HttpResponse())))
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", *settings.MIDDLEWARE]
    settings.CORS_ALLOW_ALL_ORIGINS = True
    configure(ENABLED=False)
    assert "Vary" not in pages_own(client.get("/page/"))
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "GET"}
    allowed = client.options("/page/", headers=preflight)["Access-Control-Allow-Headers"]
    assert "x-api-key" not in allowed


def pages_own(response):
    return {name for name, value in response.items() if value != "origin"}


def test_a_cached_page_holds_only_djangos_classes(db, pages, mount, settings):
    mount(path("page/", lambda request: HttpResponse(bytes(100_000))))
    cache = "django.middleware.cache."
    settings.MIDDLEWARE = [
        f"{cache}UpdateCacheMiddleware", *settings.MIDDLEWARE, f"{cache}FetchFromCacheMiddleware"
    ]  # fmt: skip
    client = keyed_client(make_account(make_plan("9/minute", "1 concurrent")))
    assert [client.get("/page/").status_code for _ in range(2)] == [200, 200]
    words = {
        str(word) for entry in pages._cache.values() for _, word, _ in pickletools.genops(entry)
    }
    assert "django.http.response" in words
    assert not [word for word in words if "ratelimits" in word]


def test_a_target_that_has_moved_fails_a_check(monkeypatch):
    monkeypatch.delattr(auth, "_get_compatible_backends")
    (error,) = (m for m in checks.run_checks(tags=["ratelimits"]) if m.id == "ratelimits.E009")
    assert "_get_compatible_backends" in error.msg
