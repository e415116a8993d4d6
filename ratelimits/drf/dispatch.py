"""Seeing a DRF request out. DRF gives throttles and authenticators no look at the response."""

from typing import Any

from django.http import HttpRequest

from ratelimits.core.admission import Admission
from ratelimits.core.refusals import Refusal
from ratelimits.engine import io
from ratelimits.http.admissions import begin, first_refusal, under_way
from ratelimits.http.finish import finish
from ratelimits.http.responses import refusal_in, reshape


class Dispatch:
    """One pass of a request through one view instance, two of whose methods it stands in for."""

    throttled = False
    _own: tuple[Admission, ...] = ()
    _raised: Refusal | None = None

    def __init__(self, request: HttpRequest, view: Any) -> None:
        self.admissions = admissions = under_way(request) or begin(request)
        self._request, self._view = request, view
        # Under the middleware, the request's own admission is left for that to finish, since it
        # sees the response as it is sent. That of a view which another calls is finished here.
        self._finishes = admissions.of_request is not None or not admissions.in_middleware

    def add(self, admission: Admission, of_request: bool = False) -> None:
        self._own += (admission,)
        self.admissions.add(admission, of_request)

    def finalize_response(
        self, view_request: Any, response: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        view = self._view
        if getattr(response, "exception", False) and (
            refusal := first_refusal(self._own) or self._raised
        ):
            response = io.run(reshape(False, self._request, refusal, response))
        response = type(view).finalize_response(view, view_request, response, *args, **kwargs)
        return self._finish(response)

    def handle_exception(self, error: Exception) -> Any:
        self._raised = refusal_in(error)  # the site's handler may leave no trace of it
        try:
            return type(self._view).handle_exception(self._view, error)
        except Exception as uncaught:
            self._finish(uncaught)
            raise

    def _finish(self, result: Any) -> Any:
        if not self._finishes:
            return result
        own, self._own = self._own, ()
        return io.run(finish(False, self._request, self.admissions, result, own))


def follow(request: HttpRequest, view: Any) -> Dispatch:
    """The view's Dispatch, set up on first use. `view` is None where a request is authenticated
    outside of its view."""
    dispatch: Dispatch | None = getattr(view, "ratelimits_dispatch", None)
    if dispatch is None:
        dispatch = Dispatch(request, view)
        if view is not None:
            view.ratelimits_dispatch = dispatch
            view.finalize_response = dispatch.finalize_response
            view.handle_exception = dispatch.handle_exception
    return dispatch
