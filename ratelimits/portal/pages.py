"""What every page does: let in only a signed-in member, and show them their own account."""

import functools
from collections.abc import Callable
from typing import Any

from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_sameorigin
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables
from django.views.decorators.http import require_http_methods

from ratelimits import limiter
from ratelimits.core.grants.rights import Grant, Offer
from ratelimits.decorators import exempt
from ratelimits.http.callers.identity import principal
from ratelimits.http.callers.keys import presented
from ratelimits.policy.callers import calendar_of
from ratelimits.views import submissions

View = Callable[..., HttpResponse]
RATE = "240/minute"  # of each member


def page(*methods: str) -> Callable[[View], View]:
    """The view gets the member's grant. It answers GET unless other methods are named.

    No plan applies and nothing is counted, so a spent quota shuts nobody out and looking is free.
    """

    def decorate(view: View) -> View:
        @login_required
        @csrf_protect
        @require_http_methods(methods or ("GET", "HEAD"))
        def signed_in(request: HttpRequest, offer: Offer, **kwargs: Any) -> HttpResponse:
            user_id, is_row = principal(request)
            turn = limiter.hit(f"ratelimits.portal:{user_id}", RATE)
            if not (turn or turn.degraded):
                answer = _refuse(request, _("That is too fast. Try again in a minute."), 429)
                answer["Retry-After"] = "60"
                return answer
            grant = None
            try:
                grant = Grant.of_member(user_id if is_row else None, offer)
                with timezone.override(calendar_of(grant.account.time_zone, 1).time_zone):
                    return view(request, grant, **kwargs)
            except PermissionDenied as error:
                return _refuse(request, str(error), 403, grant)

        @exempt
        @never_cache
        @xframe_options_sameorigin
        @sensitive_post_parameters(submissions.TOKEN)
        @functools.wraps(view)
        def keyless(request: HttpRequest, **kwargs: Any) -> HttpResponse:
            if presented(request):  # the site's own middleware may have signed its user in
                return _refuse(request, _("An API key does not open these pages. Sign in."), 403)
            return signed_in(request, **kwargs)

        return keyless

    return decorate


@sensitive_variables()
def show(request: HttpRequest, grant: Grant, name: str, title: str, **context: Any) -> HttpResponse:
    context |= {
        "title": title,
        "account": grant.account,
        "may_manage": grant.is_manager and not grant.account.suspended,
    }
    return render(request, f"ratelimits/portal/{name}.html", context)


def _refuse(
    request: HttpRequest, why: str, status: int, grant: Grant | None = None
) -> HttpResponse:
    context = {"title": _("Not available"), "why": why, "account": grant and grant.account}
    return render(request, "ratelimits/portal/refused.html", context, status=status)
