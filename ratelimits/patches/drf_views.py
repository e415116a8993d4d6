"""The middleware leaves some views until DRF knows the user. If PlanThrottle has not run by the end
of `initial`, this admits the request before the handler. Unlike the throttle, it keeps to PATHS."""

from typing import Any

from ratelimits.engine import io
from ratelimits.exceptions import as_exception
from ratelimits.http.admissions import django_request, under_way
from ratelimits.http.admit import admit
from ratelimits.http.routing import route_of
from ratelimits.patches.patch import Patch
from ratelimits.policy import live


def _then_admit(initial: Any, view: Any, view_request: Any, /, *args: Any, **kwargs: Any) -> None:
    initial(view, view_request, *args, **kwargs)
    request = django_request(view_request)
    admissions = under_way(request)
    if admissions and admissions.in_middleware and admissions.of_request is None:
        policy, snapshot = io.run(live.current(False))
        admission = io.run(admit(False, request, view_request, policy, route_of(snapshot, request)))
        if refusal := admissions.add(admission, of_request=True).refusal:
            raise as_exception(refusal)


# The middleware installs it, so a site that has only the throttle does not pay for it.
PATCH = Patch("rest_framework.views:APIView", "initial", _then_admit, at_start=False)
PATCHES = [PATCH]
