"""What the gateway's views share: the secret, and freedom from the site's own defences."""

import functools
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.http.request import HttpHeaders
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt

from ratelimits.conf import conf
from ratelimits.core.routes import ViewOptions
from ratelimits.http.forward_auth import SECRET
from ratelimits.http.responses import standard_body
from ratelimits.http.site.views import EXEMPT

View = Callable[..., HttpResponse]
_SECRET_IN_META = HttpHeaders.to_wsgi_name(SECRET)


class BadCall(Exception):
    """It is answered with a 400 that has this code and message."""


def for_gateways(view: View) -> View:
    @functools.wraps(view)
    def guarded(request: HttpRequest, **arguments: Any) -> HttpResponse:
        try:
            response = view(request, **arguments) if _has_secret(request) else _stranger()
        except BadCall as error:
            code, message = error.args
            response = JsonResponse(standard_body(code, message, None), status=400)
        response["Cache-Control"] = "no-store"
        return response

    setattr(guarded, EXEMPT, ViewOptions(exempt=True, admits_others=True))
    marked: View = login_not_required(csrf_exempt(guarded))
    for alias in settings.DATABASES:  # ATOMIC_REQUESTS would make each check wait for SQL
        marked = transaction.non_atomic_requests(alias)(marked)
    return marked


def _has_secret(request: HttpRequest) -> bool:
    return bool(conf().GATEWAY_SECRET) and constant_time_compare(
        request.META.get(_SECRET_IN_META, ""), conf().GATEWAY_SECRET or ""
    )


def _stranger() -> HttpResponse:
    """Not a 5xx, which a gateway may be set to take for a yes."""
    message = f"The {SECRET} header must hold the site's GATEWAY_SECRET."
    return JsonResponse(standard_body("not_a_gateway", message, None), status=403)
