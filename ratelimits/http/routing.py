"""The route that a request takes."""

from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpRequest
from django.urls import get_script_prefix

from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.core.routes import MAX_REMEMBERED, Route, ViewOptions
from ratelimits.http.site.handlers import name_by_method
from ratelimits.http.site.spellings import spellings
from ratelimits.http.site.views import has_throttle, is_admin, options_of
from ratelimits.models.policy.endpoints import METHODS
from ratelimits.policy.endpoints import Endpoint, Endpoints, best
from ratelimits.policy.snapshot import Snapshot


class Paths(NamedTuple):
    planned: tuple[str, ...]
    files: tuple[str, ...]


@runtime.part
def paths() -> Paths:
    urls = (settings.STATIC_URL, settings.MEDIA_URL)
    root = ("/", get_script_prefix())  # what Django makes of an unset MEDIA_URL
    files = tuple(url for url in urls if url and url.startswith("/") and url not in root)
    return Paths(tuple(conf().PATHS), files)


def method_of(request: HttpRequest) -> str:
    """As a view reads it. HEAD follows GET, and all that no endpoint can name are one."""
    method = (request.method or "").upper()
    return method if method in METHODS else "GET" if method == "HEAD" else "OTHER"


def route_of(snapshot: Snapshot, request: HttpRequest, view: Any = None) -> Route:
    """`view` is the DRF view whose throttle asks, if one does. A plan then applies at any path."""
    match, method = request.resolver_match, method_of(request)
    func, name = (match.func, match.view_name) if match else (None, "")
    planned = view is not None or _is_planned(request) or has_throttle(func)
    by_path, scoped_by_path = _by_path(snapshot, request, method)

    known = _known_routes(snapshot)
    key = (
        func,
        name,
        type(view),
        getattr(view, "action", ""),
        method,
        planned,
        by_path,
        scoped_by_path,
    )
    if route := known.get(key):
        return route
    options = options_of(func, method, view)
    if match and is_admin(match):
        route = Route(snapshot, None, options, method=method, planned=False, is_admin=True)
    else:
        names = ((match and name_by_method(match, method)) or name, name)
        endpoint = best(by_path, *(snapshot.endpoints.by_name(each, method) for each in names))
        # The best match that asks for scopes counts, so that giving a URL a cost does not open it.
        scoped = best(scoped_by_path, *(snapshot.scoped.by_name(each, method) for each in names))
        scoped = endpoint if endpoint and endpoint.exempt else scoped
        scopes = scoped.scopes if scoped else frozenset()
        route = Route(
            snapshot,
            endpoint,
            options,
            method=method,
            name=names[0],
            planned=planned,
            scopes=scopes,
        )
    return _remember(known, key, route)


def route_of_decorator(snapshot: Snapshot, request: HttpRequest, options: ViewOptions) -> Route:
    """For a decorator that acts by itself: its options, and nothing else."""
    name = request.resolver_match.view_name if request.resolver_match else ""
    known, key = _known_routes(snapshot), (options, method := method_of(request), name)
    return known.get(key) or _remember(
        known, key, Route(snapshot, None, (options,), method=method, name=name, planned=False)
    )


def route_of_inner_view(snapshot: Snapshot, request: HttpRequest, view: Any) -> Route:
    """For a DRF view that another view calls: the plan again, at the inner view's cost.

    Its decorators' limits are left out, since they act by themselves there.
    """
    outer, method = route_of(snapshot, request, view), method_of(request)
    options = tuple(o for o in options_of(None, method, view) if not o.limits)
    endpoint = None if outer.exempt else outer.endpoint
    known, key = _known_routes(snapshot), (outer, options)
    return known.get(key) or _remember(
        known, key, Route(snapshot, endpoint, options, method=method, name=outer.label)
    )


def _is_planned(request: HttpRequest) -> bool:
    planned, files = paths()
    return not request.path.startswith(files) and (
        request.path_info.startswith(planned) or _without_language(request).startswith(planned)
    )


def _by_path(
    snapshot: Snapshot, request: HttpRequest, method: str
) -> tuple[Endpoint | None, Endpoint | None]:
    """The endpoint that best matches the path, and the best of those that ask for scopes."""
    if not snapshot.endpoints.has_paths:
        return None, None
    match, bare = request.resolver_match, _without_language(request)
    urlconf, formats = getattr(request, "urlconf", None), snapshot.endpoints.formats
    others = spellings(match, bare, urlconf, formats) if match else []
    where = (request.path_info, bare, others, method)
    endpoint = _best_for(snapshot.endpoints, *where)
    return endpoint, _best_for(snapshot.scoped, *where) if snapshot.scoped.has_paths else None


def _best_for(
    endpoints: Endpoints, path: str, bare: str, others: list[tuple[str, bool]], method: str
) -> Endpoint | None:
    """A row for the very path comes first. Another URL of the view lends no exemption, and no row
    that is for its whole folder."""
    found = endpoints.by_path(path, method, bare)
    for spelling, elsewhere in others:
        if found and "*" not in found.match:
            break
        row = endpoints.by_path(spelling, method)
        if row and not (elsewhere and (row.exempt or row.is_for_folder)):
            found = best(found, row)
    return found


def _without_language(request: HttpRequest) -> str:
    """The path, less the prefix of `i18n_patterns`."""
    path, language = request.path_info, getattr(request, "LANGUAGE_CODE", None)
    return path[len(language) + 1 :] if language and path.startswith(f"/{language}/") else path


@runtime.per_schema_cache(4)
def _known_routes(snapshot: Snapshot) -> dict[object, Route]:
    return {}


def _remember(known: dict[object, Route], key: object, route: Route) -> Route:
    if len(known) >= MAX_REMEMBERED:
        known.clear()
    return known.setdefault(key, route)
