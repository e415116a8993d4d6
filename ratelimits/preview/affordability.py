"""Which plans could never afford which endpoints, however long their clients waited."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django.utils.translation import gettext as _

from ratelimits.core.routes import Route
from ratelimits.engine.counters import COST
from ratelimits.http.site.coverage import coverable
from ratelimits.http.site.views import options_of
from ratelimits.models.policy.endpoints import METHODS
from ratelimits.policy.endpoints import best
from ratelimits.policy.snapshot import Limit, Plan, Snapshot


class Shortfall(NamedTuple):
    plan: Plan
    route: Route
    limit: Limit

    @property
    def cause(self) -> str:
        text = _(
            "%(endpoint)s: it costs %(cost)s, and the limit “%(limit)s” admits at most "
            "%(capacity)s at once"
        )
        return text % {
            "endpoint": self.route.label,
            "cost": f"{self.route.cost:,}",
            "limit": self.limit.rate.in_words(),
            "capacity": f"{self.limit.rate.capacity:,}",
        }


def shortfalls(snapshot: Snapshot, plan: Plan, routes: Iterable[Route]) -> Iterator[Shortfall]:
    for route in routes:
        limits = snapshot.limits(plan, route.endpoint) + route.declared
        if too_small := [limit for limit in limits if _never_fits(limit, route.cost)]:
            yield Shortfall(plan, route, min(too_small, key=lambda x: x.rate.capacity))


def _never_fits(limit: Limit, cost: int) -> bool:
    charge = cost if limit.meter == COST and limit.rate.period else 1
    return not limit.shadow and charge > limit.rate.capacity


def priced_routes(snapshot: Snapshot) -> list[Route]:
    """Each endpoint, and each view whose cost is a constant in code."""
    endpoints = snapshot.endpoints
    routes = {str(endpoint): Route(snapshot, endpoint) for endpoint in endpoints.all}
    for url in coverable().all:
        name = url.match.view_name
        for method in METHODS:
            options = options_of(url.match.func, method)
            if any(isinstance(one.cost, int) for one in options):
                found = endpoints.by_path(url.glob, method), endpoints.by_name(name, method)
                route = Route(snapshot, best(*found), options, method=method, name=name)
                if route.cost > routes.setdefault(route.label, route).cost:
                    routes[route.label] = route
    return [route for route in routes.values() if not route.exempt]
