"""A page from Django's cache that must first pass the decorators beneath the cache.

The request goes on towards the view, and the innermost decorator answers with the page instead.
"""

from typing import Any

from django.http import HttpRequest

from ratelimits.conf import conf
from ratelimits.core.routes import ViewOptions
from ratelimits.http.admissions import under_way
from ratelimits.http.routing import method_of
from ratelimits.http.site.views import guards_of, options_of

_WAITING = "ratelimits_page"


def leave_to_decorators(request: HttpRequest, func: Any, page: Any, planned: bool) -> bool:
    """False if it owes them nothing. `planned` is whether the middleware or the throttle will
    apply those that it can see."""
    method, admissions = method_of(request), under_way(request)
    paid = [*options_of(func, method)] if planned else []
    paid += [o for made in (admissions.open if admissions else ()) for o in made.route.options]
    guards = [_terms(o) for o in guards_of(func, method) if conf().ENABLED or not o.limits]
    if set(guards) <= set(map(_terms, paid)):
        return False
    request.__dict__[_WAITING] = guards[0], page
    return True


def waiting_for(request: HttpRequest, options: ViewOptions) -> Any:
    """The page that this decorator must answer with, or None."""
    waiting = request.__dict__.get(_WAITING)
    return request.__dict__.pop(_WAITING)[1] if waiting and waiting[0] == _terms(options) else None


def _terms(options: ViewOptions) -> object:
    """The same for what `method_decorator` shows of a decorator as for what it then runs."""
    limits = tuple((limit.rate, limit.per, limit.shadow) for limit in options.limits)
    return limits, options.methods, options.key_scopes
