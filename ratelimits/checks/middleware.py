"""Where RateLimitMiddleware stands in MIDDLEWARE."""

from collections.abc import Iterator

from django.conf import settings
from django.core import checks
from django.utils.module_loading import import_string

from ratelimits.gate.hooks import CORS_MIDDLEWARE

OURS = "ratelimits.middleware.RateLimitMiddleware"
ADD_IT = f'Add "{OURS}" to MIDDLEWARE, after AuthenticationMiddleware.'
_AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"
_FETCH = "django.middleware.cache.FetchFromCacheMiddleware"
_CACHE = "django.middleware.cache.CacheMiddleware"


def is_a(cls: object, *paths: str) -> bool:
    """By name, so that the package need not be installed."""
    return any(f"{b.__module__}.{b.__qualname__}" in paths for b in getattr(cls, "__mro__", ()))


def places(*paths: str) -> list[int]:
    """Where these classes and their subclasses stand in MIDDLEWARE."""
    found = []
    for place, entry in enumerate(settings.MIDDLEWARE):
        try:
            found += [place] if is_a(import_string(entry), *paths) else []
        except ImportError:  # Django says so when it loads the middleware
            continue
    return found


def order() -> Iterator[checks.CheckMessage]:
    ours = places(OURS)
    if not ours:
        return
    if len(ours) > 1:
        yield checks.Error(
            "RateLimitMiddleware is in MIDDLEWARE more than once.",
            "Keep one, after AuthenticationMiddleware.",
            id="ratelimits.E005",
        )
        return
    if any(place > ours[0] for place in places(_AUTHENTICATION)):
        yield checks.Error(
            "RateLimitMiddleware comes before AuthenticationMiddleware, whose user it needs.",
            "Move it after AuthenticationMiddleware.",
            id="ratelimits.E006",
        )
    if any(place < ours[0] for place in places(_FETCH, _CACHE)):
        yield checks.Error(
            "RateLimitMiddleware comes after the cache middleware, so it never sees cached pages.",
            "Move it before FetchFromCacheMiddleware.",
            id="ratelimits.E007",
        )
    if any(place > ours[0] for place in places(CORS_MIDDLEWARE)):
        yield checks.Warning(
            "RateLimitMiddleware comes before CorsMiddleware, so scripts on other origins may be "
            "unable to read a refusal.",
            "Move CorsMiddleware to the top of MIDDLEWARE.",
            id="ratelimits.W003",
        )
