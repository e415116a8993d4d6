"""Putting a question to the same routing, checks and script that a real request meets."""

from typing import Any, NamedTuple

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.urls import ResolverMatch, is_valid_path
from django.utils import translation

from ratelimits.admin.insight.why.question import Question
from ratelimits.core.access import check_key
from ratelimits.core.admission import Admission, Origin
from ratelimits.core.foresee import foresee
from ratelimits.core.routes import Route
from ratelimits.engine import io
from ratelimits.http.site.catalog import request_to, route_to
from ratelimits.http.site.stack import has_middleware, is_a
from ratelimits.http.site.views import drf_class, has_throttle
from ratelimits.logins.failures import count_bad_credential
from ratelimits.policy.callers import Caller
from ratelimits.policy.live import policy
from ratelimits.policy.snapshot import Snapshot


class Target(NamedTuple):
    route: Route
    path: str = ""  # empty for any URL that no endpoint or decorator speaks of
    match: ResolverMatch | None = None


class Trial(NamedTuple):
    target: Target
    sender: Caller  # whom the key or the session stands for, though the key may be of no use
    origin: Origin
    admission: Admission


def try_out(question: Question) -> Trial:
    asked, sender = question.cleaned_data, question.caller()
    target = _target(policy().current(), asked["url"], asked["method"] or "GET")
    origin = Origin(asked["address"], asked["agent"], mirrors=asked["address"].mirrors)
    return Trial(target, sender, origin, _admit(target, sender, origin))


def _target(snapshot: Snapshot, path: str, method: str) -> Target:
    if not path:
        return Target(Route(snapshot))
    by_language = is_language_prefix_patterns_used(settings.ROOT_URLCONF)[0]
    language = translation.get_language_from_path(path) if by_language else None
    with translation.override(language or settings.LANGUAGE_CODE):
        if settings.APPEND_SLASH and not is_valid_path(path) and is_valid_path(f"{path}/"):
            path += "/"  # where the client is sent on to, for free
        match = is_valid_path(path) or None
    request = request_to(path, method)
    vars(request)["LANGUAGE_CODE"] = language
    route = route_to(snapshot, request, match)
    if not (has_middleware() or (match and has_throttle(match.func))):  # decorators act alone
        route = Route(snapshot, None, route.options, method=method, name=route.label, planned=False)
    return Target(route, path, match)


def _admit(target: Target, sender: Caller, origin: Origin) -> Admission:
    """As `http.admit` does, for a request that has only been described."""
    route, by_view = target.route, _authenticates_keys(target.match)
    if sender.key and (refusal := check_key(sender, origin.address)):
        if route.planned or route.takes_keys or by_view:
            if refusal.status == 401:  # too many of those make a 429
                asking = count_bad_credential(False, route.snapshot, origin, only_ask=True)
                refusal = io.run(asking) or refusal
            return Admission(route, sender, refusal=refusal)
        sender = Caller(origin.address.subject)
    if route.free:
        return Admission(route)
    return foresee(sender, route, route.cost if target.match or not target.path else 1, origin)


def _authenticates_keys(match: ResolverMatch | None) -> bool:
    """Such a view refuses a bad key even where no plan applies."""
    view: Any = match and match.func
    classes = getattr(drf_class(view), "authentication_classes", ())
    classes = getattr(view, "initkwargs", {}).get("authentication_classes", classes)
    return any(is_a(cls, "ratelimits.drf.classes.APIKeyAuthentication") for cls in classes)
