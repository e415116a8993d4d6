"""What can be told of a view without calling it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any

from django.contrib.admin.sites import all_sites
from django.http import HttpRequest
from django.urls import ResolverMatch

from ratelimits.core.routes import ViewOptions
from ratelimits.http.site.handlers import api_view_function, ninja_operation
from ratelimits.models.policy.endpoints import METHODS

# The wrappers that enforce limits or keys list their options here, each with what it decorated.
GUARDS = "ratelimits_guards"
# The others only leave a note. Each has its own name, since `method_decorator` keeps one value for
# a name.
NOTES = COST, EXEMPT, PREFLIGHTS = "ratelimits_cost", "ratelimits_exempt", "ratelimits_preflights"


def view_class(func: Any) -> Any:
    """Of a function that `as_view` made."""
    return getattr(func, "cls", None) or getattr(func, "view_class", None)


def drf_class(view: Any) -> Any:
    """Of a view function, or the class itself, if it is one of DRF's."""
    cls = getattr(view, "cls", view)
    return cls if hasattr(cls, "initialize_request") else None


def options_of(func: Any, method: str, view: Any = None) -> tuple[ViewOptions, ...]:
    """What can be applied before a view runs, from its decorators, the innermost first.

    `view` is the instance of its class, if there is one yet. The guards on a django-ninja
    operation are left to act by themselves, after its authentication.
    """
    layers = _layers(func, method, view)
    noted = (*_in_ninja(func, method), *layers)
    notes = (getattr(layer, name) for layer in noted for name in NOTES if hasattr(layer, name))
    return tuple(dict.fromkeys((*notes, *(o for layer in layers for o in _guards_around(layer)))))


def guards_of(func: Any, method: str) -> list[ViewOptions]:
    """Of all the decorators that enforce limits or keys on a view, the innermost first."""
    layers = (*_in_ninja(func, method), *_layers(func, method))
    return [options for layer in layers for options, _ in getattr(layer, GUARDS, ())]


def _layers(func: Any, method: str, view: Any = None) -> tuple[Any, ...]:
    """The functions that a request passes through, the innermost first."""
    cls = type(view) if view else view_class(func)
    actions = getattr(view, "action_map", None) or getattr(func, "actions", None) or {}
    handler = getattr(cls, actions.get(method.lower(), method.lower()), None)
    return api_view_function(handler), handler, getattr(cls, "dispatch", None), func


def _in_ninja(func: Any, method: str) -> tuple[Any, ...]:
    operation = ninja_operation(func, method)
    return (operation.view_func, operation.run) if operation else ()


def _guards_around(function: Any) -> Iterator[ViewOptions]:
    """A limit's budget is named after what it decorated. `method_decorator` copies attributes from
    a stand-in, so limits count here only if they are around this very function."""
    for options, decorated in getattr(function, GUARDS, ()):
        if not options.limits or _wraps(function, decorated):
            yield options


def _wraps(function: Any, inner: Any) -> bool:
    return inspect.unwrap(function, stop=lambda layer: layer is inner) is inner


def _has_throttle(func: Any) -> bool:
    """Whether a view function or a DRF class applies plans by itself, knowing DRF's user."""
    throttles = getattr(drf_class(func), "throttle_classes", ())
    throttles = getattr(func, "initkwargs", {}).get("throttle_classes", throttles)
    return isinstance(throttles, list | tuple) and any(
        getattr(throttle, "applies_plans", False) for throttle in throttles
    )


has_throttle: Callable[[Any], bool] = functools.lru_cache(maxsize=16384)(_has_throttle)


def is_admin(match: ResolverMatch) -> bool:
    """Whether the way to the view leads through the URLs of one of Django's admin sites."""
    return any(
        getattr(getattr(entry, "callback", None), "admin_site", None) is site
        for included in (match.tried[-1] if match.tried else ())
        for site in all_sites
        if site.name == getattr(included, "namespace", None)
        for entry in included.url_patterns
    )


def view_request_for(request: HttpRequest, view: Any) -> Any:
    """The request as a view would see it: under DRF, with its authenticators and parsers."""
    if (cls := drf_class(view)) is None:
        return request
    instance = cls(**getattr(view, "initkwargs", {}))
    instance.action_map = getattr(view, "actions", {})
    view_request = instance.initialize_request(request)
    view_request.parser_context = {"request": view_request, "encoding": request.encoding or "utf-8"}
    if request.content_type != "multipart/form-data":  # DRF leaves that on the request, parsed
        view_request.parsers = [_KeepingBody(parser, request) for parser in view_request.parsers]
    return view_request


class _KeepingBody:
    """A DRF parser that leaves the body for the view to parse again."""

    def __init__(self, parser: Any, request: HttpRequest) -> None:
        self.media_type, self._parser, self._request = parser.media_type, parser, request

    def parse(self, _stream: Any, media_type: str, context: Any) -> Any:
        return self._parser.parse(BytesIO(self._request.body), media_type, context)


def _is_admitted_in_drf(func: Any) -> bool:
    """Whether its plan must wait until DRF has authenticated the request: it has the throttle, or
    a cost or a `per` function that expects DRF's request."""
    if drf_class(func) is None:
        return False
    options = [one for method in METHODS for one in options_of(func, method)]
    given = [part for o in options for part in (o.cost, *(limit.per for limit in o.limits))]
    return has_throttle(func) or any(map(callable, given))


is_admitted_in_drf: Callable[[Any], bool] = functools.lru_cache(maxsize=16384)(_is_admitted_in_drf)
