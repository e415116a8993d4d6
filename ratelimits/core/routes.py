"""Routes: what the policy and the code say of one kind of call, worked out once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ratelimits import runtime
from ratelimits.policy.callers import Caller, Variant
from ratelimits.policy.endpoints import Endpoint
from ratelimits.policy.limits import EffectiveLimits, plan_of
from ratelimits.policy.snapshot import Limit, Plan, Snapshot

MAX_REMEMBERED = 50_000


@dataclass(frozen=True, eq=False)
class ViewOptions:
    """What one decorator says about a view."""

    limits: tuple[Limit, ...] = ()
    methods: frozenset[str] | None = None  # that the limits apply to
    cost: int | Callable[[Any], Any] | None = None
    exempt: bool = False
    key_scopes: frozenset[str] | None = None  # it needs a key, which needs these
    answers_preflights: bool = False
    admits_others: bool = False  # it answers for other calls, so nothing applies to its own


class Route:
    def __init__(
        self,
        snapshot: Snapshot,
        endpoint: Endpoint | None = None,
        options: tuple[ViewOptions, ...] = (),
        *,
        method: str = "",
        name: str = "",
        planned: bool = True,
        scopes: frozenset[str] = frozenset(),
        is_admin: bool = False,
        leaves_out: Callable[[Limit], bool] | None = None,
    ) -> None:
        """`options` go from the innermost decorator out. `planned` is whether plans apply here,
        `scopes` what the policy asks of a key, and `name` stands in history if no endpoint does.
        `leaves_out` picks the limits that cannot work for this kind of call."""
        self.snapshot, self.endpoint, self.options = snapshot, endpoint, options
        self.label = str(endpoint or name)
        self.exempt = bool(endpoint and endpoint.exempt) or any(o.exempt for o in options)
        self.planned = planned and not self.exempt
        self.on_outage = endpoint.on_outage if endpoint else None
        self.charge = endpoint.charge if endpoint else "always"

        demands = [o.key_scopes for o in options if o.key_scopes is not None]
        self.scopes, self.requires_key = scopes.union(*demands), bool(demands)
        self.takes_keys = self.requires_key or bool(self.scopes)

        # The nearest decorator counts. The admin's cost beats a constant, but not a computation.
        coded = next((o.cost for o in options if o.cost is not None), 1)
        self.compute_cost = coded if callable(coded) else None
        self.cost = coded if isinstance(coded, int) else 1
        if endpoint and endpoint.cost is not None:
            self.cost = endpoint.cost

        applying = (o for o in options if o.methods is None or method in o.methods)
        self.declared = [limit for o in applying for limit in o.limits]  # by decorators
        # Where no plan applies, an endpoint's limits for every plan still do.
        own = snapshot.limits_on(None, endpoint) if endpoint and not self.exempt else []
        self._without_plan = own + self.declared
        # With no policy to read, any view might have scopes or blocks.
        self.lacks_policy = snapshot.missing and not (self.exempt or is_admin)
        # On a free route nothing applies, so the caller is not even identified.
        self.free = not (self.planned or self._without_plan or self.takes_keys or self.lacks_policy)
        self.free |= any(o.admits_others for o in options)
        self._leaves_out = leaves_out
        self._by_tier: dict[object, EffectiveLimits] = {}

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def named(snapshot: Snapshot, endpoint: str) -> "Route":
        """For a call that has no request: "chat", "/reports/" or "POST /reports/"."""
        method, _, name = endpoint.strip().rpartition(" ")
        find = snapshot.endpoints.by_path if name.startswith("/") else snapshot.endpoints.by_name
        return Route(snapshot, find(name, method.strip().upper()), name=name)

    def waives(self, failed: bool) -> bool:
        """Whether the cost is given back for a call that ended so."""
        return self.charge == ("successes" if failed else "failures")

    def limits_for(self, caller: Caller) -> EffectiveLimits:
        limits = self._by_tier.get(caller.tier)
        if limits is None:
            limits = self.limits_under(plan_of(self.snapshot, caller), caller.variant())
            if caller.tier is not None and len(self._by_tier) < MAX_REMEMBERED:
                self._by_tier[caller.tier] = limits
        return limits

    def limits_under(self, plan: Plan | None, variant: Variant | None) -> EffectiveLimits:
        limits = self._without_plan
        if self.planned:
            caps = self.snapshot.confined(variant.caps, self.endpoint) if variant else []
            limits = self.snapshot.limits(plan, self.endpoint) + caps + self.declared
        if self._leaves_out:
            limits = [limit for limit in limits if not self._leaves_out(limit)]
        return _shared_limits(self.snapshot)(plan, tuple(limits), variant)


@runtime.per_schema_cache(4)
def _shared_limits(snapshot: Snapshot) -> Callable[..., EffectiveLimits]:
    """Routes with the same limits get one object, and so share leases and remembered refusals."""
    return functools.lru_cache(MAX_REMEMBERED)(functools.partial(EffectiveLimits, snapshot))
