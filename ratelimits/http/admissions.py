"""The admissions made so far for one request. It is all that is kept on the request."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from django.http import HttpRequest

from ratelimits.core.admission import Admission
from ratelimits.core.refusals import Refusal
from ratelimits.policy.callers import Caller

THROTTLE = "throttle"  # the part that stands for the plan, in `use_prepaid`
Release = Callable[[bool], Coroutine[Any, Any, None]]  # takes `aio`


class Admissions:
    """A request may pass the middleware, the throttle and decorators, one inside the other.

    The first to know the caller charges the plan and the view's decorators in one decision, which
    is `of_request`. Each of the others then finds its part prepaid and lets the request by. That
    works once: a second pass, as when a batch view calls another view, is charged as a new call.

    An inner entry point gives `finish` the admissions that it made. Those of the entry points
    around it stay open, as do those beside it in a batch that runs its views at once.
    """

    of_request: Admission | None = None
    _passed: tuple[object, ...] = ()  # the parts that have asked `use_prepaid`

    def __init__(self, in_middleware: bool = False) -> None:
        self.in_middleware = in_middleware  # the middleware has yet to finish the request
        self.open: list[Admission] = []  # not settled yet, the outermost first
        self.settled: list[Admission] = []
        self.releases: list[Release] = []  # of the reservations that its view has made

    def add(self, admission: Admission, of_request: bool = False) -> Admission:
        self.open.append(admission)
        if of_request:
            self.of_request = admission
        return admission

    def use_prepaid(self, part: object) -> bool:
        """Whether `of_request` has paid for this part: a decorator's options, or THROTTLE.

        It is true at most once for each part.
        """
        if self.of_request is None or part in self._passed:
            return False
        self._passed, route = (*self._passed, part), self.of_request.route
        return route.planned if part is THROTTLE else part in route.options

    def caller(self) -> Caller | None:
        """Whom the request was admitted as."""
        return next((admission.caller for admission in self.open if admission.caller), None)

    def refusal(self) -> Refusal | None:
        return first_refusal(self.open)


def first_refusal(admissions: Iterable[Admission]) -> Refusal | None:
    for admission in admissions:
        if admission.refusal:
            return admission.refusal
    return None


def admissions_of(request: HttpRequest) -> Admissions | None:
    """Those of the latest pass of this request, even if it has ended."""
    return getattr(request, "ratelimits", None)


def under_way(request: HttpRequest) -> Admissions | None:
    """Those of an entry point further out, which has yet to finish the request."""
    admissions: Admissions | None = getattr(request, "ratelimits", None)
    return admissions if admissions and (admissions.in_middleware or admissions.open) else None


def begin(request: Any, in_middleware: bool = False) -> Admissions:
    admissions = request.ratelimits = Admissions(in_middleware)
    return admissions


def django_request(view_request: Any) -> HttpRequest:
    """Django's request, given that or the one that DRF wraps around it."""
    request: HttpRequest = getattr(view_request, "_request", view_request)
    return request
