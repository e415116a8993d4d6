"""What a plan would charge for a request that is known only from an access log."""

import functools
from contextlib import nullcontext
from dataclasses import replace
from urllib.parse import unquote

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest
from django.urls import is_valid_path
from django.utils import translation

from ratelimits.core.routes import Route
from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.http.site.catalog import route_to
from ratelimits.policy.cache import database
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Limit, Rows, Snapshot
from ratelimits.replay.simulation import Price

_REMEMBERED = 20_000


class Pricing:
    def __init__(self, slug: str) -> None:
        """Raises LookupError, with a message, if there is no such plan."""
        # The site-wide controls are for today's emergency, so they say nothing of the plan.
        self._snapshot = Snapshot(replace(Rows.read(database()), controls=()))
        plans, typed = self._snapshot.by_slug, slug.strip()
        named = (p for p in plans.values() if typed.lower() in (p.slug.lower(), p.name.lower()))
        plan = plans.get(typed) or next(named, None)
        if plan is None:
            known = f"The plans are: {', '.join(sorted(plans))}." if plans else "There are none."
            raise LookupError(f"No plan has the slug {slug!r}. {known}")
        self.plan = plan
        self.left_out: set[str] = set()  # limits that a log cannot show the use of
        self._endpoints = {endpoint.id: str(endpoint) for endpoint in self._snapshot.endpoints.all}
        self._urlconf = settings.ROOT_URLCONF
        self._script_name = (settings.FORCE_SCRIPT_NAME or "").rstrip("/")
        self._by_language = is_language_prefix_patterns_used(self._urlconf)[0]
        self._route = functools.lru_cache(_REMEMBERED)(self._find_route)
        self._price = functools.cache(self._work_out)
        self.label = functools.cache(self._label)

    def price(self, method: str, path: str, status: int) -> Price | None:
        """None for a request that is not counted. A log's OPTIONS are taken to be preflights."""
        if method == "OPTIONS":
            return None
        return self._price(self._route(method, path), status >= 400)

    def _find_route(self, method: str, path: str) -> Route:
        request = HttpRequest.__new__(HttpRequest)  # without its empty GET, POST and FILES
        request.method, request.path = method, unquote(path)
        request.path_info = request.path.removeprefix(self._script_name)
        if self._by_language:
            language = translation.get_language_from_path(request.path_info)
            request.LANGUAGE_CODE = language or settings.LANGUAGE_CODE
        with translation.override(request.LANGUAGE_CODE) if self._by_language else nullcontext():
            match = is_valid_path(request.path_info, self._urlconf) or None
        return route_to(self._snapshot, request, match)

    def _work_out(self, route: Route, failed: bool) -> Price | None:
        if route.free:
            return None
        effective = route.limits_under(self.plan, None)
        if unseen := [limit for limit in effective.limits if not _shows_in_a_log(limit)]:
            whole = EffectiveLimits(self._snapshot, self.plan, unseen)
            self.left_out.update(self.label(whole, counter) for counter in whole.budget.counters)
            effective = EffectiveLimits(
                self._snapshot, self.plan, filter(_shows_in_a_log, effective.limits)
            )
        return Price(route.label, effective, route.cost, route.waives(failed))

    def _label(self, effective: EffectiveLimits, counter: Counter) -> str:
        limit = next(limit for limit in effective.limits if limit.id == counter.limit_id)
        where = f" on {self._endpoints[limit.endpoint_id]}" if limit.endpoint_id else ""
        return effective.label(counter) + where


def _shows_in_a_log(limit: Limit) -> bool:
    """A log has no durations, no bodies and no meters."""
    by_request = callable(limit.per) or limit.per == "name"
    return bool(limit.rate.period) and limit.meter in (COST, REQUESTS) and not by_request
