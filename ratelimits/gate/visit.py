"""What the limiter knows of one request, shared by every entry point that sees it."""

from collections.abc import Sequence
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from django.http import HttpRequest

from ratelimits.engine.budget import Subjects
from ratelimits.engine.decision import Decision
from ratelimits.engine.slots import Held
from ratelimits.gate.addresses import Address, client_address
from ratelimits.policy.callers import Caller
from ratelimits.policy.terms import Terms

if TYPE_CHECKING:
    from ratelimits.gate.refusals import Refusal
    from ratelimits.gate.routes import Mark, Route

# Set by the middleware, for `authenticate()` calls that are not given the request.
current_request: ContextVar[HttpRequest | None] = ContextVar("ratelimits_request", default=None)


class Charge(NamedTuple):
    terms: Terms
    subjects: Subjects
    cost: int
    decision: Decision
    held: Held | None


class Visit:
    """Defaults stand on the class, so that making one costs next to nothing."""

    owned = False  # an entry point has taken on the job of calling `finish`
    by_middleware = False
    planned = False  # the pass that applies the plan has run
    finished = False
    key_checked = False
    keyed: Caller | None = None  # the valid key's caller
    key_refusal: "Refusal | None" = None
    failure_counted = False
    caller: Caller | None = None
    route: "Route | None" = None
    terms: Terms | None = None
    pending: "tuple[Mark, ...]" = ()  # decorators that wait for the throttle
    applied: "tuple[Mark, ...]" = ()
    charges: Sequence[Charge] = ()
    refusal: "Refusal | None" = None
    deciding = 0.0
    in_flight = False
    signed_in_as: str | None = None  # the digest of a name whose password was right
    cache_control: str | None = None  # the view's own, before "private" was added
    _address: Address | None = None

    def __init__(self) -> None:
        self.started = perf_counter()

    def address(self, request: HttpRequest) -> Address:
        if self._address is None:
            self._address = client_address(request.META)
        return self._address


def visit_of(request: HttpRequest) -> Visit:
    visit: Visit | None = request.__dict__.get("_ratelimits")
    if visit is None:
        visit = request.__dict__["_ratelimits"] = Visit()
    return visit


def plain(request: Any) -> HttpRequest:
    """Django's request, given that or DRF's."""
    inner: HttpRequest = request.__dict__.get("_request", request)
    return inner
