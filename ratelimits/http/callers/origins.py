"""Where a request comes from, and whom its content names."""

import re
import time
from typing import Any

from django.http import HttpRequest

from ratelimits.core.admission import Origin
from ratelimits.core.mirrors import Mirror
from ratelimits.core.routes import Route
from ratelimits.engine import io
from ratelimits.http.callers import names
from ratelimits.http.callers.addresses import client_address
from ratelimits.http.site.functions import call_site
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.subjects import Kind, Subject

_STAMP = re.compile(r"(?:t=)?(\d{10})\.?(\d{0,9})")  # seconds, or milli-, micro- or nanoseconds


def origin_of(request: HttpRequest) -> Origin:
    address, queued_ms = client_address(request.META), 0.0
    if address.via_trusted_proxy and (
        stamp := _STAMP.match(request.META.get("HTTP_X_REQUEST_START", ""))
    ):
        queued_ms = (time.time() - float(f"{stamp[1]}.{stamp[2]}")) * 1000
    return Origin(
        address, request.META.get("HTTP_USER_AGENT", ""), queued_ms, mirrors=address.mirrors
    )


async def origin_for(
    aio: bool, request: HttpRequest, view_request: Any, route: Route, limits: EffectiveLimits
) -> Origin:
    """With the subjects of the limits that are per account named, or per a function."""
    origin = origin_of(request)
    named: dict[object, Subject] = {}
    mirrors = origin.mirrors
    for per in limits.pers:
        if per == "name":
            field = route.endpoint.name_field if route.endpoint else ""
            named[per], *former = await io.blocking(aio, names.named_in, view_request, field)
            mirrors += tuple(Mirror(named[per], subject) for subject in former)
        elif callable(per) and (value := await call_site(aio, per, view_request)) is not None:
            named[per] = Kind.CUSTOM.of(value)
    return origin._replace(named=named, mirrors=mirrors) if named else origin
