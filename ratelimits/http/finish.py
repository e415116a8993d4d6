"""A request's way out: settle its admissions, and tell the client and the site of them."""

import logging
from asyncio import CancelledError
from collections.abc import Sequence
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from ratelimits import signals
from ratelimits.conf import conf
from ratelimits.core.admission import Admission, Outcome
from ratelimits.core.refusals import Refusal
from ratelimits.core.settle import settle
from ratelimits.engine import io
from ratelimits.http import streams
from ratelimits.http.admissions import Admissions, admissions_of, first_refusal
from ratelimits.http.callers.addresses import anonymous_caller, client_address
from ratelimits.http.headers import add_headers
from ratelimits.http.logins import lockout
from ratelimits.http.responses import refusal_in, reshape
from ratelimits.http.routing import route_of
from ratelimits.logins.bans import bans
from ratelimits.policy import live
from ratelimits.subjects import Kind


async def finish(
    aio: bool,
    request: HttpRequest,
    admissions: Admissions,
    result: Any,
    own: Sequence[Admission] | None = None,
) -> Any:
    """Settle an entry point's `own` admissions, or else all, and return the response to send.

    `result` is what the view returned, or the exception that it raised.
    """
    is_response = isinstance(result, HttpResponseBase)
    if aio and isinstance(result, CancelledError):
        await streams.wait_for_view()
    ending = admissions.open if own is None else own
    refusal = first_refusal(ending)
    # The view itself may have refused, through the limiter or a login that is locked out.
    if refusal is None and (refusal := refusal_in(result) or lockout()):
        ending = (*ending, *await _still_to_report(aio, request, admissions, refusal))
    if refusal and is_response:
        result = await reshape(aio, request, refusal, result)

    outcome = Outcome.REFUSED_LATER if refusal else _outcome(result)
    for admission in ending[::-1]:
        admissions.open.remove(admission)
        is_part = not admission.route.planned and _has_outer(admissions, admission)
        if admission.slot and is_response and streams.holds_until_sent(aio, admission, result):
            admission = admission._replace(slot=None)  # the response frees it
        if conf().ENABLED:
            admission = await settle(admission, outcome, aio, is_part)
            if admission.refusal:
                await _announce(aio, request, admission)
        admissions.settled.append(admission)
    if admissions.releases and (own is None or not (admissions.in_middleware or admissions.open)):
        await streams.release_once_sent(aio, admissions.releases, result)

    if is_response:
        add_headers(request, admissions, result, refusal)
    return result


def _outcome(result: Any) -> Outcome:
    if isinstance(result, BaseException):
        return Outcome.HUNG_UP if isinstance(result, CancelledError) else Outcome.CRASHED
    status = getattr(result, "status_code", 200)  # django-ninja's views return plain data
    if status < 400:
        return Outcome.SUCCEEDED
    return Outcome.FAILED if status < 500 else Outcome.CRASHED


def _has_outer(admissions: Admissions, admission: Admission) -> bool:
    """Whether another admission stands for this request in history."""
    whole = admissions.of_request
    return admission is not whole and any(a and a.caller for a in (whole, *admissions.open))


async def _still_to_report(
    aio: bool, request: HttpRequest, admissions: Admissions, refusal: Refusal
) -> list[Admission]:
    """The admission of a refusal that came from further in, unless it was settled there."""
    if not any(made.refusal is refusal for made in (*admissions.open, *admissions.settled)):
        admissions.add(await _refused_in_view(aio, request, admissions, refusal))
    return [made for made in admissions.open if made.refusal is refusal]


async def _refused_in_view(
    aio: bool, request: HttpRequest, admissions: Admissions, refusal: Refusal
) -> Admission:
    """For a refusal that `decide` did not make: a lockout, `limiter.slot` or `limiter.reserve`."""
    for made in admissions.open:
        if made.caller:
            return Admission(made.route, made.caller, made.limits, refusal=refusal)
    _, snapshot = await live.current(aio)
    return Admission(route_of(snapshot, request), anonymous_caller(request.META), refusal=refusal)


async def _announce(aio: bool, request: HttpRequest, refused: Admission) -> None:
    """Count a refusal towards a ban, and send the signal."""
    caller, refusal, limits = refused.caller, refused.refusal, refused.limits
    assert caller and refusal
    if refused.route.snapshot.controls.ban_after and refusal.status == 429:
        address = client_address(request.META)
        if address.number is not None and (
            refusal.for_failures or Kind.ADDRESS.holds(caller.subject)
        ):
            bans().refused(address.subject)
    if signals.refused.receivers:
        facts = {
            "request": request,
            "refusal": refusal,
            "subject": caller.subject,
            "plan": limits.plan.slug if limits and limits.plan else None,
            "endpoint": refused.route.label,
        }
        await io.blocking(aio, lambda: signals.refused.send_robust(Refusal, **facts))


def is_not_a_refusal(record: logging.LogRecord) -> bool:
    """A filter for Django's log, which would have a line for each request of a flood."""
    request, status = getattr(record, "request", None), getattr(record, "status_code", None)
    admissions = admissions_of(request) if isinstance(request, HttpRequest) else None
    made = admissions.settled if admissions else []
    # nginx's checks hear of every refusal as a 403.
    return not any(one.refusal and status in (one.refusal.status, 403) for one in made)
