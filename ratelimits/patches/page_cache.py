"""Django's page cache: a copy for each key, no budget in any, and a charge for every hit.

`cache_page` stores and serves a response before any middleware can add Vary or charge for it.
"""

import copy
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest
from django.urls import Resolver404, resolve
from django.utils.cache import patch_cache_control

from ratelimits.conf import conf
from ratelimits.engine import io
from ratelimits.http import cached_pages, headers
from ratelimits.http.admissions import begin, django_request, under_way
from ratelimits.http.callers import keys
from ratelimits.http.finish import finish
from ratelimits.http.late import admit_late
from ratelimits.http.site.stack import has_middleware
from ratelimits.http.site.views import has_throttle
from ratelimits.patches.patch import Patch


def _store(original: Any, middleware: Any, request: Any, response: Any) -> Any:
    can_be_kept = request.method in ("GET", "HEAD") and response.status_code in (200, 304)
    # Keys hold even while limits are off, so their callers must never share a page.
    if not (can_be_kept and (conf().ENABLED or keys.presented(request))):
        return original(middleware, request, response)
    headers.vary_on_key(response)
    put_back = _take_ours_off(response)
    response = original(_for_caller(middleware, request), request, response)
    if getattr(response, "is_rendered", True):
        put_back(response)
    else:  # the copy is made once it is rendered
        response.add_post_render_callback(put_back)
    return response


def _take_ours_off(response: Any) -> Callable[[Any], None]:
    """Leave it as the view made it, and return a function that undoes that."""
    budget = {name: response[name] for name in headers.BUDGET_HEADERS if name in response}
    for name in budget:
        del response[name]
    close = vars(response).pop("close", None)  # which frees a concurrency slot
    own = vars(response).pop(headers.OWN_CACHE_CONTROL, None)
    if own:
        response["Cache-Control"] = own
    elif own is not None:
        del response["Cache-Control"]

    def put_back(response: Any) -> None:
        for name, value in budget.items():
            response[name] = value
        if close:
            response.close = close
        if own is not None:
            headers.make_private(response)

    return put_back


def _fetch(original: Any, middleware: Any, view_request: Any) -> Any:
    """Admit a hit that the middleware, the throttle or a decorator would never see. Otherwise it
    would be free, and open to a bad key or a caller without the scopes."""
    request = django_request(view_request)
    if (response := original(_for_caller(middleware, request), view_request)) is None:
        return None
    func, outer = _view_of(request), under_way(request)
    stands_in = not outer and _is_guarded(request, func)
    planned = stands_in or bool(outer and outer.in_middleware)
    if cached_pages.leave_to_decorators(request, func, response, planned):
        return None
    if not outer and keys.presented(request):
        patch_cache_control(response, private=True)
    if not stands_in:
        return response
    admissions = begin(request, in_middleware=True)  # it stands in for the middleware
    io.run(admit_late(False, request, admissions, response))
    admissions.in_middleware = False
    return io.run(finish(False, request, admissions, response))


def _for_caller(middleware: Any, request: HttpRequest) -> Any:
    """Pages for keys are kept under a prefix of their own.

    Django's cache key holds the headers' values but not their names, so a revoked secret, sent
    where it is not read as a key, would find that key's copy. And Django keeps one Vary list for
    each URL, while only callers with no key vary on cookies.
    """
    if keys.presented(request):
        middleware = copy.copy(middleware)
        middleware.key_prefix += ".keyed"
    return middleware


def _view_of(request: HttpRequest) -> Any:
    try:
        urlconf = getattr(request, "urlconf", None)
        return (request.resolver_match or resolve(request.path_info, urlconf)).func
    except Resolver404:
        return None


def _is_guarded(request: HttpRequest, func: Any) -> bool:
    """Whether a miss would have met the middleware or the throttle further in."""
    if request.resolver_match:  # on an async view, `cache_page` runs in the event loop
        return has_throttle(func) and not iscoroutinefunction(func)
    return has_middleware() or has_throttle(func)


_CACHE = "django.middleware.cache"
PATCHES = [
    Patch(f"{_CACHE}:UpdateCacheMiddleware", "process_response", _store, always=True),
    Patch(f"{_CACHE}:FetchFromCacheMiddleware", "process_request", _fetch, always=True),
]
