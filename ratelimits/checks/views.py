"""Whether the site's views are reached by a plan, and know their callers."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.conf import settings
from django.core import checks

from ratelimits.checks.middleware import ADD_IT
from ratelimits.conf import conf
from ratelimits.core.routes import ViewOptions
from ratelimits.http.site.catalog import URL
from ratelimits.http.site.coverage import coverable
from ratelimits.http.site.stack import OURS, is_a, places
from ratelimits.http.site.views import has_throttle, options_of
from ratelimits.models.policy.endpoints import METHODS
from ratelimits.preview.effect import some_of

_THROTTLE = "ratelimits.drf.classes.PlanThrottle"
_AUTHENTICATOR = "ratelimits.drf.classes.APIKeyAuthentication"
_PERMISSION = "ratelimits.drf.classes.HasAPIKey"
_SESSION = "rest_framework.authentication.SessionAuthentication"
_JWT = "rest_framework_simplejwt.authentication.JWTAuthentication"
_HOMES = {
    _THROTTLE: "throttle_classes",
    _AUTHENTICATOR: "authentication_classes",
    _PERMISSION: "permission_classes",
}


def enforcement() -> Iterator[checks.CheckMessage]:
    if not (places(OURS) or limited_by_themselves()):
        yield checks.Warning(
            "Nothing enforces limits: there is no RateLimitMiddleware, and no view has "
            "PlanThrottle or @rate_limit.",
            f"{ADD_IT} If you only call ratelimits.limiter yourself, silence this check.",
            id="ratelimits.W004",
        )


def limited_by_themselves() -> bool:
    return any(
        has_throttle(url.match.func) or any(o.limits for o in _options(url)) for url in _urls()
    )


def drf_users() -> Iterator[checks.CheckMessage]:
    if not (_urls() and places(OURS)):
        return
    blind = [
        url
        for prefix in conf().PATHS
        for url in coverable().matching(f"{prefix}*")
        if not has_throttle(url.match.func)
        and not any(o.exempt for o in _options(url))
        and not all(is_a(c, _AUTHENTICATOR, _SESSION) for c in _classes(url, "authentication"))
    ]
    if blind:
        yield checks.Warning(
            "These views have users that only DRF knows (by token, JWT or Basic) but no "
            f"PlanThrottle, so those users are limited as anonymous: {_names(blind)}.",
            'Add "ratelimits.drf.PlanThrottle" to REST_FRAMEWORK["DEFAULT_THROTTLE_CLASSES"], and '
            "to the throttle_classes of each view that sets its own.",
            id="ratelimits.W005",
        )


def key_views() -> Iterator[checks.CheckMessage]:
    unknown, shadowed = [], []
    for url in _urls():
        authenticators = _classes(url, "authentication")
        ours = [n for n, cls in enumerate(authenticators) if is_a(cls, _AUTHENTICATOR)]
        if not ours and any(is_a(cls, _PERMISSION) for cls in _classes(url, "permission")):
            unknown.append(url)
        if ours and any(map(_takes_any_bearer, authenticators[: ours[0]])):
            shadowed.append(url)
    hint = (
        'Put "ratelimits.drf.APIKeyAuthentication" first in '
        'REST_FRAMEWORK["DEFAULT_AUTHENTICATION_CLASSES"], or in the authentication_classes of a '
        "view that sets its own."
    )
    if unknown:
        yield checks.Warning(
            "These views ask for a key but have no APIKeyAuthentication, so request.auth and "
            f"request.user are not the key's: {_names(unknown)}.",
            hint,
            id="ratelimits.W006",
        )
    if shadowed:
        yield checks.Warning(
            "In these views another authenticator comes first and rejects a key that is sent as "
            f'"Authorization: Bearer": {_names(shadowed)}.',
            hint,
            id="ratelimits.W007",
        )


def _takes_any_bearer(cls: Any) -> bool:
    if is_a(cls, _JWT):
        return "Bearer" in getattr(settings, "SIMPLE_JWT", {}).get("AUTH_HEADER_TYPES", "Bearer")
    return str(getattr(cls, "keyword", "")).lower() == "bearer"


def misplaced_classes() -> Iterator[checks.CheckMessage]:
    from ratelimits.drf import HasScopes

    mistakes: dict[tuple[str, str], list[URL]] = {}
    for url in _urls():
        for kind in ("throttle", "authentication", "permission"):
            for cls in _classes(url, kind):
                home = next((home for path, home in _HOMES.items() if is_a(cls, path)), None)
                if cls is HasScopes:
                    mistake = "HasScopes is not called", 'Write HasScopes("reports:write").'
                elif home and home != f"{kind}_classes":
                    mistake = f"{cls.__name__} is among the {kind} classes", f"Move it to {home}."
                else:
                    continue
                mistakes.setdefault(mistake, []).append(url)
    for (problem, hint), urls in mistakes.items():
        yield checks.Error(f"{problem} in: {_names(urls)}.", hint, id="ratelimits.E008")


def paths() -> Iterator[checks.CheckMessage]:
    for prefix in conf().PATHS if _urls() else ():
        if "*" in prefix or not coverable().matching(f"{prefix}*"):
            starts = sorted({"/" + url.glob[1:].partition("/")[0] for url in _urls()})
            yield checks.Warning(
                f"RATELIMITS['PATHS'] holds {prefix!r}, but no URL starts with that.",
                "Give plain prefixes, with no wildcards and without the script name. The site's "
                f"URLs start with: {', '.join(starts[:20])}.",
                id="ratelimits.W008",
            )


def _urls() -> list[URL]:
    return coverable().all if getattr(settings, "ROOT_URLCONF", None) else []


def _options(url: URL) -> set[ViewOptions]:
    return {one for method in METHODS for one in options_of(url.match.func, method)}


def _classes(url: URL, kind: str) -> list[Any]:
    """A DRF view's classes of one kind, with `A | B` and `~A` taken apart."""
    name = f"{kind}_classes"
    given = getattr(getattr(url.match.func, "cls", None), name, ())
    given = getattr(url.match.func, "initkwargs", {}).get(name, given)
    return list(_operands(given)) if isinstance(given, list | tuple) else []


def _operands(classes: Iterable[Any]) -> Iterator[Any]:
    for cls in classes:
        inner = [getattr(cls, name) for name in ("op1_class", "op2_class") if hasattr(cls, name)]
        yield from _operands(inner) if inner else (cls,)


def _names(urls: list[URL]) -> str:
    names = dict.fromkeys(url.title for url in urls)
    return some_of(names, len(names), most=5, length=200)
