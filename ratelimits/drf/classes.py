"""The classes that go into a DRF view's settings."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from django.utils.functional import lazy
from django.utils.translation import gettext_lazy as _
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.throttling import BaseThrottle

from ratelimits.conf import conf
from ratelimits.core.refusals import missing_scopes
from ratelimits.core.routes import Route
from ratelimits.drf.dispatch import follow
from ratelimits.engine import io
from ratelimits.exceptions import as_exception
from ratelimits.http.admissions import THROTTLE, Admissions, django_request
from ratelimits.http.admit import admit, judge_key
from ratelimits.http.callers import keys
from ratelimits.http.headers import key_headers
from ratelimits.http.routing import route_of, route_of_inner_view
from ratelimits.models.base import read_scopes
from ratelimits.policy import live
from ratelimits.policy.callers import Caller

if TYPE_CHECKING:
    from rest_framework.request import Request
    from rest_framework.views import APIView


class PlanThrottle(BaseThrottle):
    """Applies the caller's plan, the endpoint's limits and the view's decorators, in one call."""

    applies_plans = True

    def allow_request(self, request: "Request", view: "APIView") -> bool:
        io.run(_throttle(request, view))
        return True


async def _throttle(view_request: Any, view: Any) -> None:
    """Admit the request or, if it has been admitted already, this view as one that another calls.

    Raises Refused, since DRF's own 429 could not say which limit it was.
    """
    request = django_request(view_request)
    dispatch = follow(request, view)
    if dispatch.throttled:  # the view lists PlanThrottle twice
        return
    admissions, dispatch.throttled = dispatch.admissions, True
    is_first = admissions.of_request is None
    policy, snapshot = await live.current(False)
    route = (route_of if is_first else route_of_inner_view)(snapshot, request, view)
    if not is_first and _is_paid_for(admissions, route):
        return
    admission = await admit(False, request, view_request, policy, route)
    dispatch.add(admission, is_first)
    if admission.refusal:
        raise as_exception(admission.refusal)


def _is_paid_for(admissions: Admissions, inner: Route) -> bool:
    """The request's admission covers the first DRF view that it reaches, unless that view has a
    cost of its own."""
    paid = admissions.of_request.route.options if admissions.of_request else ()
    priced = any(options.cost is not None and options not in paid for options in inner.options)
    return not priced and admissions.use_prepaid(THROTTLE)


class APIKeyAuthentication(BaseAuthentication):
    def authenticate(self, request: "Request") -> tuple[Any, Any] | None:
        holder = key_holder(request)
        return (keys.user_of(holder), keys.LazyKey(holder)) if holder else None

    def authenticate_header(self, request: "Request") -> str:
        return "Api-Key"


def key_holder(view_request: Any) -> Caller | None:
    """Of the request's key, if it has one. Raises Refused if that is bad or lacks a scope."""
    request, view = django_request(view_request), (view_request.parser_context or {}).get("view")
    if holder := keys.verified(request):
        return holder
    if view and not conf().ENABLED:  # nothing else then tells a cache that keys get other answers
        view.headers["Vary"] = ", ".join((view.headers.get("Vary", "Accept"), *key_headers()))
    return io.run(_check_key(request, view)) if keys.presented(request) else None


async def _check_key(request: Any, view: Any) -> Caller | None:
    dispatch = follow(request, view)
    refusal = dispatch.admissions.refusal()  # so that one bad key is counted once
    if refusal is None:
        policy, snapshot = await live.current(False)
        holder, refusal = await keys.check(False, request, policy)
        if refusal or (holder and snapshot.scoped.all):  # no throttle may follow to check scopes
            route = route_of(snapshot, request, view)
            checked = await judge_key(False, request, route, holder, refusal)
            if refusal := checked.refusal:
                dispatch.add(checked)
        if refusal is None:
            return holder
    raise as_exception(refusal)


class HasAPIKey(BasePermission):
    """Lets in any valid key, whether or not it has a user."""

    message = _("This needs an API key.")
    scopes: frozenset[str] = frozenset()

    def has_permission(self, request: "Request", view: "APIView") -> bool:
        holder = key_holder(request)
        return bool(holder and holder.key and self.scopes <= holder.key.scopes)


def HasScopes(*scopes: str | Iterable[str]) -> type[HasAPIKey]:
    """`permission_classes = [HasScopes("reports:write")]`: a valid key with all of these."""
    required = frozenset(scope for given in scopes for scope in read_scopes(given))
    message = lazy(lambda: missing_scopes(required, True).message, str)()
    return type("HasScopes", (HasAPIKey,), {"scopes": required, "message": message})
