"""`usage-plan/`: tells the AWS API Gateway authorizer how to meter the key that it presents."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_variables

from ratelimits.decorators import exempt
from ratelimits.edge.allowances import allowance_of, usual_plan
from ratelimits.engine import clock
from ratelimits.http.callers.addresses import client_address
from ratelimits.http.callers.keys import presented
from ratelimits.policy import live
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.policy.callers import Caller


@login_not_required
@exempt
@never_cache
def usage_plan(request: HttpRequest) -> JsonResponse:
    """The plan is null for a key that only Django should meter, and for one that is not valid."""
    snapshot, caller = live.policy().current(), _holder(request)
    plan = caller and usual_plan(snapshot, snapshot.rules, caller)
    if not (plan and caller and caller.account):
        return JsonResponse({"account": None, "plan": None, "figures": None})
    figures = allowance_of(snapshot, plan, caller.variant()).figures
    return JsonResponse({"account": caller.account.id, "plan": plan.slug, "figures": figures})


@sensitive_variables()
def _holder(request: HttpRequest) -> Caller | None:
    """A key that is tied to networks is not valid from the authorizer's address."""
    secret, address = presented(request) or "", client_address(request.META)
    try:
        caller = live.policy().find_key(secret, address.subject)
    except SQLUnavailable:
        return None
    key = caller and caller.key
    return caller if key and key.expires > clock.now() and not key.networks else None
