"""Decorators for function, class-based and async views."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.contrib.auth.decorators import login_not_required
from django.db import connections
from django.http import HttpRequest, HttpResponse

from ratelimits.conf import conf
from ratelimits.core.admission import Admission
from ratelimits.core.routes import ViewOptions
from ratelimits.engine import io
from ratelimits.engine.counters import REQUESTS
from ratelimits.engine.rates import MAX_AMOUNT, Rate, parse_all
from ratelimits.exceptions import Refused, as_exception
from ratelimits.http import cached_pages
from ratelimits.http.admissions import Admissions, begin, django_request, under_way
from ratelimits.http.admit import admit, admit_ahead_of_drf, admit_key
from ratelimits.http.callers import keys
from ratelimits.http.finish import finish
from ratelimits.http.responses import answer, instead_of_view
from ratelimits.http.routing import method_of, route_of_decorator
from ratelimits.http.site.views import (
    COST,
    EXEMPT,
    GUARDS,
    PREFLIGHTS,
    drf_class,
    has_throttle,
    is_admitted_in_drf,
    options_of,
    view_class,
)
from ratelimits.models.base import read_scopes
from ratelimits.models.policy.endpoints import METHODS
from ratelimits.models.policy.limits import MAX_DELAY
from ratelimits.policy import live
from ratelimits.policy.limits import declare
from ratelimits.policy.snapshot import Limit

View = TypeVar("View")
_PERS = ("account", "key", "user", "ip", "everyone")


def rate_limit(
    *rates: str | Rate,
    per: str | Callable[[Any], object] = "account",
    methods: str | Iterable[str] | None = None,
    group: str | None = None,
    shadow: bool = False,
    max_delay: float = 0,
) -> Callable[[View], View]:
    """Limit requests to a view, on top of any plan. Views with one `group` share a budget."""
    parsed = parse_all(rates)
    if not callable(per) and per not in _PERS:
        raise ValueError(f"per must be a callable or one of {_PERS}, not {per!r}.")
    if not 0 <= max_delay <= MAX_DELAY:
        raise ValueError(f"max_delay must be from 0 to {MAX_DELAY} seconds.")
    only = None
    if methods is not None:
        named = methods.replace(",", " ").split() if isinstance(methods, str) else methods
        only = frozenset(method.upper().replace("HEAD", "GET") for method in named)
        if not only or not only <= set(METHODS):
            raise ValueError(f"methods must be drawn from {METHODS}, not {methods!r}.")

    @functools.cache  # `method_decorator` decorates anew on every call
    def options_for(name: str) -> ViewOptions:
        identity = group or f"{name} {sorted(only or ())} {_name(per) if callable(per) else ''}"
        key = f":d{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
        limits = [Limit(rate, per, REQUESTS, shadow, max_delay, group=key) for rate in parsed]
        declare(limits)
        return ViewOptions(tuple(limits), only)

    return lambda view: _guard(view, options_for(_name(view)))


def cost(amount: int | Callable[[Any], Any]) -> Callable[[View], View]:
    """What a request costs: a number, which the admin can replace, or a function of the request."""
    if not callable(amount) and not (type(amount) is int and 0 <= amount <= MAX_AMOUNT):
        raise ValueError(
            f"A cost is a whole number from 0 to 10^12, or a callable, not {amount!r}."
        )
    return functools.partial(_note, name=COST, options=ViewOptions(cost=amount))


def exempt(view: View) -> View:
    """Free a view of plans, rules and shedding."""
    return _note(view, EXEMPT, ViewOptions(exempt=True))


def key_required(*scopes: str | Iterable[str]) -> Callable[[View], View]:
    """Let in only a valid key that has these scopes, and make its user `request.user`."""
    if any(map(callable, scopes)):
        raise TypeError('Call it, as in @key_required() or @key_required("reports:read").')
    required = frozenset(scope for given in scopes for scope in read_scopes(given))
    return functools.partial(_guard, options=ViewOptions(key_scopes=required))


def answers_preflights(view: View) -> View:
    """Let a browser's free CORS preflight reach a function view that answers OPTIONS itself."""
    return _note(view, PREFLIGHTS, ViewOptions(answers_preflights=True))


def _name(function: Any) -> str:
    """What tells a view or a `per` function from others, and is the same in every process.

    It is a stored format: Redis keeps a decorator's counts under its hash. A lambda has no name, so
    the names and constants in it stand for one. Nothing is decided by them.
    """
    if isinstance(function, functools.partial):
        bound = getattr(function.func, "__self__", None)
        of = f"{_name(type(bound))} " if bound is not None else ""
        return of + _name(function.func) + _plain(*function.args, *function.keywords.values())
    owner = view_class(function) or function
    owner = owner if hasattr(owner, "__qualname__") else type(owner)
    traits = [
        value
        for given in ("view_initkwargs", "initkwargs", "actions")
        for value in (getattr(function, given, None) or {}).values()
    ]
    if owner.__name__ == "<lambda>":
        cells = (cell.cell_contents for cell in owner.__closure__ or () if cell != CellType())
        traits += [*owner.__code__.co_names, *owner.__code__.co_consts, *cells]
    return f"{owner.__module__}.{owner.__name__}.{owner.__qualname__}{_plain(*traits)}"


def _plain(*values: object) -> str:
    """Only texts and numbers, since the text of another object may hold its address in memory."""
    return str(sorted({str(value) for value in values if isinstance(value, str | int)}))


def _note(view: View, name: str, options: ViewOptions) -> View:
    """Leave the options for the middleware and the throttle to read. Of two costs the nearer
    counts, but that of a class replaces its base's."""

    def wrap(inner: Any, aio: bool) -> Any:
        async def async_view(*args: Any, **kwargs: Any) -> Any:
            return await inner(*args, **kwargs)

        def sync_view(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        wrapper = functools.wraps(inner)(async_view if aio else sync_view)
        if isinstance(view, type) or not hasattr(wrapper, name):
            setattr(wrapper, name, options)
        return wrapper

    return _apply(view, wrap)


def _guard(view: View, options: ViewOptions) -> View:
    """Enforce limits or a key, even where there is no middleware or throttle."""

    def wrap(inner: Any, aio: bool) -> Any:
        async def async_view(*args: Any, **kwargs: Any) -> Any:
            return await _serve(True, inner, options, args, kwargs)

        def sync_view(*args: Any, **kwargs: Any) -> Any:
            if _dispatches_async(inner, args):
                return async_view(*args, **kwargs)
            return io.run(_serve(False, inner, options, args, kwargs))

        wrapper = functools.wraps(inner)(async_view if aio else sync_view)
        setattr(wrapper, GUARDS, (*getattr(inner, GUARDS, ()), (options, inner)))
        # A key is its login. Django's LoginRequiredMiddleware would ask before the key is read.
        return wrapper if options.key_scopes is None else login_not_required(wrapper)

    return _apply(view, wrap)


def _apply(view: View, wrap: Callable[[Any, bool], Any]) -> View:
    """`wrap` takes a function, and whether it is async."""
    target: Any = view
    if not isinstance(view, type):
        return cast(View, wrap(view, iscoroutinefunction(target)))
    target.dispatch = wrap(target.dispatch, getattr(view, "view_is_async", False))
    return view


def _dispatches_async(view: Any, args: Any) -> bool:
    """The `dispatch` of an async class is a plain function, whose result Django awaits."""
    if getattr(view, "__name__", "") != "dispatch":
        return False
    method = view
    while hasattr(method, "__wrapped__") and not isinstance(method, functools.partial):
        method = method.__wrapped__
    # `method_decorator` gives the method bound, in a partial.
    instance = getattr(getattr(method, "func", method), "__self__", args[0] if args else None)
    return bool(getattr(instance, "view_is_async", False))


async def _serve(aio: bool, view: Any, options: ViewOptions, args: Any, kwargs: Any) -> Any:
    """Apply the options here, unless the middleware or the throttle has or will."""

    async def run_view() -> Any:
        if (page := cached_pages.waiting_for(request, options)) is not None:
            return page
        return await view(*args, **kwargs) if aio else view(*args, **kwargs)

    instance, view_request = _instance_and_request(args, kwargs)
    request, owner = django_request(view_request), view if instance is None else type(instance)
    inside_drf, outer = view_request is not request, under_way(request)
    if (outer and outer.use_prepaid(options)) or (options.limits and not conf().ENABLED):
        return await run_view()
    if not inside_drf and _is_left_to_drf(request, outer, options, owner, instance):
        return await run_view()

    admissions = outer or begin(request)
    own: list[Admission] = []
    in_another_view = admissions.of_request is not None and not inside_drf
    restore_user = keys.note_user(request) if in_another_view and not options.limits else None
    response = None
    try:
        admission = admissions.add(await _admit(aio, request, view_request, options, owner))
        own.append(admission)
        if admission.refusal and outer and inside_drf:
            raise as_exception(admission.refusal)  # through the site's DRF exception handler
        response = await instead_of_view(aio, request, admission, view)
        response = await run_view() if response is None else response
    except BaseException as error:
        if outer or not isinstance(error, Refused):
            await finish(aio, request, admissions, error, own)
            raise
        response = await answer(aio, request, error.refusal)  # nothing further out would
        response = await finish(aio, request, admissions, response, own)
        _roll_back_atomic_requests()
        return response
    finally:
        if restore_user and (response is None or _is_complete(response)):
            restore_user()  # the next view of a batch may not have asked for keys
    return await finish(aio, request, admissions, response, own)


def _is_complete(response: Any) -> bool:
    """Unlike a stream, a template or django-ninja's data, which may yet read `request.user`."""
    return isinstance(response, HttpResponse) and getattr(response, "is_rendered", True)


def _roll_back_atomic_requests() -> None:
    """As Django would, had the view's exception reached it."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)


def _instance_and_request(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Of a call to a view. The instance is a method's `self`, and None for a function."""
    instance = None
    if args and not isinstance(django_request(args[0]), HttpRequest):
        instance, *args = args
    return instance, args[0] if args else kwargs.get("request")


async def _admit(
    aio: bool, request: HttpRequest, view_request: Any, options: ViewOptions, owner: Any
) -> Admission:
    policy, snapshot = await live.current(aio)
    route = route_of_decorator(snapshot, request, options)
    if not options.limits:
        return await admit_key(aio, request, request, policy, route)
    around_drf = view_request is request and drf_class(owner)
    if around_drf and any(limit.per not in ("ip", "everyone") for limit in options.limits):
        return await admit_ahead_of_drf(aio, request, owner, policy, route)
    return await admit(aio, request, view_request, policy, route)


def _is_left_to_drf(
    request: HttpRequest, outer: Admissions | None, options: ViewOptions, owner: Any, instance: Any
) -> bool:
    """Whether it is around a DRF view that will admit the request, once DRF knows the user."""
    if not options.limits or (outer and outer.of_request):
        return False
    func = request.resolver_match.func if request.resolver_match else None
    left_by_middleware = outer and outer.in_middleware and is_admitted_in_drf(func)
    if not (has_throttle(func or owner) or left_by_middleware):
        return False
    return options in options_of(func, method_of(request), instance)
