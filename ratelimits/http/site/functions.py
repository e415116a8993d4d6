"""Calling the site's own functions of a request: IDENTIFY, REFUSAL_BODY, a cost or a `per`."""

import logging
import math
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import async_to_sync

from ratelimits.core.routes import Route
from ratelimits.engine import io
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.http.callers import keys
from ratelimits.reporting.notices import notices


async def call_site(aio: bool, function: Callable[[Any], Any], view_request: Any) -> Any:
    """Call a function, sync or async. If it fails, log that and return None."""
    try:
        with keys.as_key_user(view_request):
            if not iscoroutinefunction(function):
                return await io.blocking(aio, function, view_request)
            if aio:
                return await function(view_request)
            return async_to_sync(function)(view_request)
    except Exception as error:
        in_view = view_request.__dict__.get("parser_context", {}).get("view")
        if in_view and hasattr(error, "get_full_details"):
            raise  # DRF's own answer, such as to a body that does not parse
        name = getattr(function, "__qualname__", "A callable")
        notices().log(logging.WARNING, "%s failed, so the default applies.", name, exc_info=True)
        return None


async def computed_cost(aio: bool, route: Route, view_request: Any) -> int:
    """Rounded up. One that is negative or no number gives the usual cost."""
    assert route.compute_cost
    value = await call_site(aio, route.compute_cost, view_request)
    try:
        if (number := Decimal(str(value))) >= 0:
            return math.ceil(min(number, Decimal(MAX_AMOUNT + 1)))
    except (InvalidOperation, ValueError):
        pass
    message = "The cost computed for %s is not a number from 0 up, so it costs %d."
    notices().log(logging.WARNING, message, route.label or "a view", max(route.cost, 1))
    return max(route.cost, 1)
