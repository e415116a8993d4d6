"""All of the site-wide policy, read at one moment and never changed afterwards."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from ratelimits import models
from ratelimits.engine import clock
from ratelimits.engine.rates import InvalidRate, Rate
from ratelimits.policy.endpoints import Endpoint, Endpoints
from ratelimits.policy.networks import blocks
from ratelimits.policy.rules import Rules

logger = logging.getLogger("ratelimits")


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    id: int
    slug: str
    name: str
    description: str
    default_for: str | None
    public: bool
    leased: bool
    priority: int


@dataclass(frozen=True, slots=True)
class Limit:
    """A limit from a row or, with no id, from a decorator."""

    rate: Rate
    per: Any  # a value of models.Limit.Per, or a decorator's callable
    meter: str
    shadow: bool = False
    max_delay: float = 0.0
    id: int | None = None
    plan_id: int | None = None
    endpoint_id: int | None = None
    group: str = ""  # a decorator's


@dataclass(frozen=True)
class Rows:
    plans: Sequence[models.Plan] = ()
    limits: Sequence[models.Limit] = ()
    endpoints: Sequence[models.Endpoint] = ()
    rules: Sequence[models.Rule] = ()
    bans: Sequence[models.Ban] = ()
    controls: Sequence[models.Controls] = ()

    @classmethod
    def read(cls, using: str) -> "Rows":
        bans = models.Ban.objects.filter(kind=models.Ban.Kind.BAN, expires_at__gt=timezone.now())
        tables = (models.Plan, models.Limit, models.Endpoint, models.Rule)
        queries: list[Any] = [*(t._default_manager for t in tables), bans, models.Controls.objects]
        return cls(*(list(query.using(using)) for query in queries))

    def values(self) -> list[Any]:
        """For telling whether anything has changed."""
        tables: Iterable[Sequence[Any]] = vars(self).values()
        return [[{**vars(row), "_state": None} for row in rows] for rows in tables]


class Snapshot:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.plans = {
            p.pk: Plan(
                p.pk,
                p.slug,
                p.name,
                p.description,
                p.default_for,
                p.public,
                p.counting == models.Plan.Counting.LEASED,
                p.priority,
            )
            for p in rows.plans
        }
        self.by_slug = {plan.slug: plan for plan in self.plans.values()}
        self.defaults = {plan.default_for: plan for plan in self.plans.values() if plan.default_for}
        self.endpoints = Endpoints(Endpoint.of(row) for row in rows.endpoints if row.match)
        self.weighted = any(endpoint.cost not in (None, 1) for endpoint in self.endpoints.all)
        self.scoped = Endpoints(endpoint for endpoint in self.endpoints.all if endpoint.scopes)
        self.controls = rows.controls[0] if rows.controls else models.Controls()
        self.sheds = bool(self.controls.shed_in_flight or self.controls.shed_queue_ms)
        self.has_rules = bool(rows.rules or rows.bans)
        bans = {ban.subject: ban.expires_at.timestamp() for ban in rows.bans}
        self._rules = Rules([row for row in rows.rules if _works(row)], bans, clock.now())
        self._limits: dict[tuple[int | None, int | None], list[Limit]] = {}
        for row in filter(_works, rows.limits):
            where = (row.plan_id, row.endpoint_id)
            limit = Limit(row.parsed, row.per, row.meter, row.shadow, row.max_delay, row.pk, *where)
            self._limits.setdefault(where, []).append(limit)
        self.memo: dict[object, Any] = {}  # for whatever upper layers work out from this snapshot

    def at_scale(self, percent: int) -> "Snapshot":
        """The plans alone, with no rule and no other incident switch. For describing them."""
        controls = [models.Controls(scale_percent=percent)]
        return Snapshot(replace(self.rows, rules=(), bans=(), controls=controls))

    def limits(self, plan: Plan | None, endpoint: Endpoint | None) -> list[Limit]:
        """Those on all endpoints, and then those on this one."""
        return self.limits_on(plan, None) + (self.limits_on(plan, endpoint) if endpoint else [])

    def limits_on(self, plan: Plan | None, endpoint: Endpoint | None) -> list[Limit]:
        endpoint_id = endpoint.id if endpoint else None
        own = self._limits.get((plan.id, endpoint_id), []) if plan else []
        return own + self._limits.get((None, endpoint_id), [])

    @property
    def rules(self) -> Rules:
        if (now := clock.now()) >= self._rules.until:
            self._rules = Rules(self._rules.rows, self._rules.bans, now)
        return self._rules


def _works(row: models.Limit | models.Rule) -> bool:
    """A row written past `save()` may be broken. It must not take the rest down with it."""
    try:
        _ = row.parsed if isinstance(row, models.Limit) else blocks(row.networks)
    except (InvalidRate, ValidationError) as error:
        logger.error("%s %s is ignored: %s", type(row).__name__, row.pk, error)
        return False
    return True
