"""`RateLimitMiddleware`: plans for any view, and protection for `authenticate()`."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse

from ratelimits.conf import conf
from ratelimits.engine import io
from ratelimits.exceptions import Refused
from ratelimits.http.admissions import begin, under_way
from ratelimits.http.admit import admit, admit_ahead_of_drf
from ratelimits.http.callers import browsers
from ratelimits.http.finish import finish
from ratelimits.http.late import admit_late
from ratelimits.http.logins import Serving, serving
from ratelimits.http.responses import answer, instead_of_view
from ratelimits.http.routing import route_of
from ratelimits.http.site.views import is_admitted_in_drf
from ratelimits.patches import drf_views
from ratelimits.policy import live


class RateLimitMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        drf_views.PATCH.install()
        self._get_response = get_response
        self._aio = iscoroutinefunction(get_response)
        if self._aio:
            markcoroutinefunction(self)
            # Django would run a sync `process_view` in a thread.
            self.process_view = self._before_view  # type: ignore[method-assign]

    def __call__(self, request: HttpRequest) -> Any:
        return self._serve(request) if self._aio else io.run(self._serve(request))

    async def _serve(self, request: HttpRequest) -> Any:
        """Django calls `process_view`, and then the view, from within `get_response`."""
        aio, admissions = self._aio, begin(request, in_middleware=True)
        context = serving.set(current := Serving(request, []))
        try:
            try:
                response = self._get_response(request)
                response = await response if aio else response
                if admissions.of_request is None:  # no view was reached, or none admitted it
                    await admit_late(aio, request, admissions, response)
            except BaseException as error:
                await finish(aio, request, admissions, error)
                raise
            response = await finish(aio, request, admissions, response)
        finally:
            admissions.in_middleware = False
            serving.reset(context)
        for login in current.logins:
            if login.succeeded and login.digests:
                browsers.remember(request, response, login.digests)
        return response

    def process_view(self, request: HttpRequest, view: Any, *_: Any) -> Any:
        """`_before_view` for WSGI. It repeats one check, to save making a coroutine."""
        return None if _is_left_to_drf(view) else io.run(self._before_view(request, view))

    async def _before_view(self, request: HttpRequest, view: Any, *_: Any) -> HttpResponse | None:
        """Admit the request. A response, such as a 429, is sent in place of the view's."""
        aio, admissions = self._aio, under_way(request)
        if admissions is None or _is_left_to_drf(view):
            return None
        policy, snapshot = await live.current(aio)
        route = route_of(snapshot, request)
        if route.takes_keys and is_admitted_in_drf(view):  # so limits are off
            admission = await admit_ahead_of_drf(aio, request, view, policy, route)
        else:
            admission = await admit(aio, request, request, policy, route)
        admissions.add(admission, of_request=True)
        return await instead_of_view(aio, request, admission, view)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return io.run(answer(False, request, error.refusal)) if isinstance(error, Refused) else None


def _is_left_to_drf(view: Any) -> bool:
    """Whether the throttle, or else `patches/drf_views.py`, will admit it once DRF knows the user.

    With limits off that patch does not act, so the middleware must check the view's scopes.
    """
    return is_admitted_in_drf(view) and conf().ENABLED
