"""What a request costs when the view computes it, and whose budgets it comes out of."""

import logging
import math
from decimal import Decimal, InvalidOperation
from typing import Any

from django.http import HttpRequest

from ratelimits.engine.budget import Subjects
from ratelimits.engine.counters import safe
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.gate import names
from ratelimits.gate.addresses import client_address
from ratelimits.gate.identity import call_site
from ratelimits.gate.routes import Route
from ratelimits.policy.callers import Caller
from ratelimits.policy.terms import Terms, subject_of
from ratelimits.reporting.notices import notices


async def computed_cost(aio: bool, route: Route, seen: Any) -> int:
    """Rounded up. One that is negative or no number gives the usual cost."""
    assert route.compute
    value = await call_site(aio, route.compute, seen)
    try:
        if (number := Decimal(str(value))) >= 0:
            return math.ceil(min(number, Decimal(MAX_AMOUNT + 1)))
    except (InvalidOperation, ValueError):
        pass
    message = "The cost computed for %s is not a number from 0 up, so it costs %d."
    notices().log(logging.WARNING, message, route.label or "a view", max(route.cost, 1))
    return max(route.cost, 1)


async def subjects_of(
    aio: bool, request: HttpRequest, seen: Any, route: Route, terms: Terms, caller: Caller
) -> Subjects:
    subjects = []
    for per in terms.pers:
        if callable(per):
            value = await call_site(aio, per, seen)
            subjects.append(caller.subject if value is None else f"x{safe(value)}")
        elif per == "name":
            subjects.append(
                names.named_in(seen, route.endpoint.name_field if route.endpoint else "")
            )
        else:
            address = client_address(request.META).subject if per == "ip" else ""
            subjects.append(subject_of(per, caller, address))
    return tuple(subjects)
