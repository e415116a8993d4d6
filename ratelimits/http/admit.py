"""A request's way in: build a caller and a cost, and ask the core. `finish` is the way out.

`view_request` is the request as its view sees it, which under DRF is not Django's own.
"""

from typing import Any

from django.http import HttpRequest

from ratelimits.conf import conf
from ratelimits.core.access import check_rules, check_scopes
from ratelimits.core.admission import NO_ORIGIN, Admission
from ratelimits.core.decide import decide, subjects_of
from ratelimits.core.mirrors import mirror_limits
from ratelimits.core.refusals import Refusal, unavailable
from ratelimits.core.routes import Route
from ratelimits.engine import io
from ratelimits.engine.budget import Subjects
from ratelimits.http.admissions import admissions_of, django_request
from ratelimits.http.callers import keys
from ratelimits.http.callers.addresses import anonymous_caller
from ratelimits.http.callers.identity import identify, principal
from ratelimits.http.callers.origins import origin_for, origin_of
from ratelimits.http.routing import route_of
from ratelimits.http.site.functions import computed_cost
from ratelimits.http.site.views import view_request_for
from ratelimits.logins.failures import count_bad_credential
from ratelimits.policy import live
from ratelimits.policy.cache import Policy, SQLUnavailable
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.subjects import Kind


async def admit(
    aio: bool,
    request: HttpRequest,
    view_request: Any,
    policy: Policy,
    route: Route,
    cost: int | None = None,
) -> Admission:
    """Check the key, identify the caller, work out the cost unless it is given, and `decide`."""
    if route.free or is_preflight(request):
        return Admission(route)
    if not conf().ENABLED:
        if route.takes_keys or route.lacks_policy or (route.planned and keys.presented(request)):
            return await admit_key(aio, request, view_request, policy, route)
        return Admission(route)

    holder, refusal = await keys.check(aio, request, policy)
    if refusal and (route.planned or route.takes_keys):
        return await judge_key(aio, request, route, holder, refusal)
    valid_holder = None if refusal else holder  # where only decorators apply, a bad key is no key
    if valid_holder and view_request is request and (route.planned or route.takes_keys):
        keys.give_to_plain_view(request, valid_holder, as_user=route.takes_keys)
    try:
        caller = await identify(aio, request, view_request, policy, valid_holder)
    except SQLUnavailable:  # a user whose account is not known here might be suspended
        return Admission(route, anonymous_caller(request.META), refusal=unavailable())

    if cost is None:
        cost = await computed_cost(aio, route, view_request) if route.compute_cost else route.cost
    origin, snapshot, limits = NO_ORIGIN, route.snapshot, route.limits_for(caller)
    # Only rules, shedding, ceilings and limits on something other than the caller read the origin.
    if snapshot.has_rules or snapshot.sheds or caller.in_crowd or not limits.by_account:
        origin = await origin_for(aio, request, view_request, route, limits)
    return await decide(caller, route, cost, origin, aio)


async def admit_key(
    aio: bool, request: HttpRequest, view_request: Any, policy: Policy, route: Route
) -> Admission:
    """Check only the key and the route's scopes, even with limits off, and charge nothing."""
    if is_preflight(request):
        return Admission(route)
    if route.lacks_policy:
        return Admission(route, anonymous_caller(request.META), refusal=unavailable())
    holder, refusal = await keys.check(aio, request, policy)
    if holder and not refusal and view_request is request:
        keys.give_to_plain_view(request, holder, as_user=route.takes_keys)
    elif not (holder or refusal or route.requires_key) and route.scopes:
        user_id, _ = await io.blocking(aio, principal, view_request)
        holder = None if user_id is None else Caller(Kind.USER.of(user_id), None, None, user_id)
    return await judge_key(aio, request, route, holder, refusal)


async def admit_ahead_of_drf(
    aio: bool, request: HttpRequest, view: Any, policy: Policy, route: Route
) -> Admission:
    """For a DRF view that has yet to run, whose authenticators are asked for the user now.

    DRF leaves that user on Django's request, where the view would take it for the session's.
    """
    restore_user = keys.note_user(request)
    try:
        return await admit(aio, request, view_request_for(request, view), policy, route)
    finally:
        restore_user()


async def admit_outside_views(
    aio: bool, request: HttpRequest, policy: Policy, route: Route
) -> Admission:
    """`admit` for a gateway or a socket. With limits off, that checks a key only where scopes ask
    for one and leaves the rest to the view's authenticator. Here there is none, so all are checked.
    """
    if conf().ENABLED or route.free:
        return await admit(aio, request, request, policy, route)
    return await admit_key(aio, request, request, policy, route)


async def judge_key(
    aio: bool, request: HttpRequest, route: Route, holder: Caller | None, refusal: Refusal | None
) -> Admission:
    """Given what `keys.check` found: refuse a key that is bad or lacks the route's scopes."""
    caller = holder or anonymous_caller(request.META)
    if refusal:
        if refusal.status == 401 and conf().ENABLED:  # too many of those make a 429
            refusal = await count_bad_credential(aio, route.snapshot, origin_of(request)) or refusal
        return Admission(route, caller, refusal=refusal)
    refusal = check_scopes(route, caller)
    if refusal and holder and conf().ENABLED:  # a block is told first, as `decide` would
        ruling = check_rules(route.snapshot, origin_of(request), holder)
        refusal = ruling if isinstance(ruling, Refusal) else refusal
    return Admission(route, caller, refusal=refusal)


def is_preflight(request: HttpRequest) -> bool:
    """A browser's own CORS preflight, which is free. It has no credentials and no body."""
    return (
        request.method == "OPTIONS"
        and "HTTP_ORIGIN" in request.META
        and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META
        and not (keys.has_credentials(request) or request.META.get("HTTP_COOKIE"))
        and request.META.get("CONTENT_LENGTH") in (None, "", "0")
    )


async def limits_of(aio: bool, view_request: Any) -> tuple[Caller, EffectiveLimits, Subjects]:
    """What the request was charged to or, if nothing has applied its plan, what it would be."""
    request = django_request(view_request)
    admissions = admissions_of(request)
    made = admissions.of_request if admissions else None
    if made and made.route.planned and made.caller and made.limits:
        return made.caller, made.limits, made.subjects
    policy, snapshot = await live.current(aio)
    holder, refusal = await keys.check(aio, request, policy)
    caller = await identify(aio, request, view_request, policy, None if refusal else holder)
    route = route_of(snapshot, request)
    route = Route(snapshot, None if route.exempt else route.endpoint)  # even outside PATHS
    limits = route.limits_for(caller)
    origin = await origin_for(aio, request, view_request, route, limits)
    return caller, *mirror_limits(limits, subjects_of(caller, limits, origin), origin.mirrors)
