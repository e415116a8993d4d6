"""Counting a request that was answered before its limits were: a 404, a cached page, a 401."""

import contextlib

from django.conf import settings
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.urls import Resolver404, is_valid_path, resolve

from ratelimits.conf import conf
from ratelimits.core.admission import Admission
from ratelimits.engine import io
from ratelimits.http.admissions import Admissions
from ratelimits.http.admit import admit
from ratelimits.http.callers import keys
from ratelimits.http.callers.addresses import anonymous_caller
from ratelimits.http.callers.identity import principal
from ratelimits.http.callers.origins import origin_of
from ratelimits.http.logins import lockout, serving
from ratelimits.http.responses import refusal_in
from ratelimits.http.routing import route_of
from ratelimits.http.site.stack import places
from ratelimits.http.site.views import view_request_for
from ratelimits.logins.failures import count_bad_credential
from ratelimits.policy import live


async def admit_late(
    aio: bool, request: HttpRequest, admissions: Admissions, response: HttpResponseBase
) -> None:
    """Add the request's admission, unless it has been refused already."""
    status, view_request = response.status_code, request
    if admissions.refusal() or refusal_in(response) or lockout():
        return
    if status >= 400 and not conf().ENABLED:  # nothing is counted, and nothing was given away
        return
    if status == 404 and not request.resolver_match and _will_redirect(request):
        return
    policy, snapshot = await live.current(aio)
    if status in (401, 403) and await _failed_to_authenticate(aio, request):
        current = serving.get()
        if not (current and current.logins):  # a wrong password has been counted as one
            refusal = await count_bad_credential(aio, snapshot, origin_of(request))
            if refusal:
                caller = anonymous_caller(request.META)
                admissions.add(Admission(route_of(snapshot, request), caller, refusal=refusal))
        return
    if status not in (401, 403):  # on those, DRF has left its user on the request
        with contextlib.suppress(Resolver404):
            urlconf = getattr(request, "urlconf", None)
            request.resolver_match = request.resolver_match or resolve(request.path_info, urlconf)
            view_request = view_request_for(request, request.resolver_match.func)
    route = route_of(snapshot, request)
    cost = None if status < 300 else 1  # only what was served has the route's own cost
    admissions.add(await admit(aio, request, view_request, policy, route, cost), of_request=True)


async def _failed_to_authenticate(aio: bool, request: HttpRequest) -> bool:
    if not keys.has_credentials(request) or keys.presented(request):  # `admit` checks our own
        return False
    user_id, _ = await io.blocking(aio, principal, request)
    return user_id is None


def _will_redirect(request: HttpRequest) -> bool:
    """Whether this 404 lacks only a slash or a language prefix, which outer middleware adds."""
    path, language = request.path_info, getattr(request, "LANGUAGE_CODE", None)
    slashes = settings.APPEND_SLASH and places("django.middleware.common.CommonMiddleware")
    forms = {path, path.removesuffix("/") + "/"} if slashes else {path}
    forms |= {f"/{language}{form}" for form in forms if language}
    return any(is_valid_path(form, getattr(request, "urlconf", None)) for form in forms - {path})
