"""The Prometheus endpoint. It needs the `metrics` extra."""

import hmac

from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_variables

from ratelimits import extras
from ratelimits.conf import conf
from ratelimits.decorators import exempt
from ratelimits.reporting.usage.metrics import Collector

PERMISSION = "ratelimits.view_traffic"


@login_not_required
@exempt
@never_cache
def view(request: HttpRequest) -> HttpResponse:
    if not (_has_token(request) or _is_permitted(request)):
        raise Http404
    try:
        with extras.needed("metrics", by="This page"):
            from prometheus_client import exposition
    except extras.MissingExtra as missing:
        return HttpResponse(f"{missing}\n", "text/plain", status=501)
    encode, content_type = exposition.choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(Collector()), content_type)


@sensitive_variables()
def _has_token(request: HttpRequest) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    token = conf().METRICS_TOKEN
    if not token or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())


def _is_permitted(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(user and getattr(user, "is_staff", False) and user.has_perm(PERMISSION))
