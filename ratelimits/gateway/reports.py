"""The upstream's report of what a call used, such as tokens, once it knows."""

import functools
import json
from typing import Any

from django.conf import settings
from django.core import signing
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_POST

from ratelimits.core.admission import Admission
from ratelimits.engine import io
from ratelimits.engine.counters import COST
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.gateway.guard import BadCall, for_gateways
from ratelimits.http.forward_auth import TICKET
from ratelimits.http.meters import Payer, charge_to

_SALT = "ratelimits.gateway.ticket"
_FIELDS = {"ticket": None, "units": None, "meter": COST, "label": "", "idempotency_key": None}


def ticket_for(admission: Admission) -> str:
    """Whom a report is charged to. It is signed, since it leaves the site."""
    caller, limits = admission.caller, admission.limits
    payer = Payer.under(caller, limits, admission.subjects) if caller and limits else Payer([])
    return _signed(payer._replace(counted=tuple(payer.counted)), settings.SECRET_KEY)


@functools.lru_cache(maxsize=4096)  # a client gets the same one on each call
def _signed(payer: Payer, key: str) -> str:
    return signing.Signer(key=key, salt=_SALT).sign_object(payer.dump(), compress=True)


@for_gateways
@require_POST
def report(request: HttpRequest) -> HttpResponse:
    try:
        ticket, units, meter, label, idempotency_key = _read(request.body)
        payer = signing.Signer(salt=_SALT).unsign_object(ticket)
        decision = io.run(charge_to(False, payer, units, meter, label, idempotency_key))
    except signing.BadSignature:
        raise BadCall("bad_report", f"The ticket is not one from a {TICKET} header.") from None
    except ValueError as error:
        raise BadCall("bad_report", str(error)) from None
    return JsonResponse({"remaining": decision.remaining if decision.counter else None})


def _read(body: bytes) -> list[Any]:
    """The values of `_FIELDS`, in order."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError("The body must be a JSON object.")
    if unknown := sorted(given.keys() - _FIELDS):
        raise ValueError(f"There is no field {unknown[0]!r}. The fields are {', '.join(_FIELDS)}.")
    values = _FIELDS | {name: value for name, value in given.items() if value is not None}
    if not (type(values["units"]) is int and 0 <= values["units"] <= MAX_AMOUNT):
        raise ValueError("units must be a whole number from 0 to 10^12.")
    for name in ("ticket", "meter"):
        if not isinstance(values[name], str):
            raise ValueError(f"{name} must be text.")
    return list(values.values())
