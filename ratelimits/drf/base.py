"""What this app's own DRF views share."""

from typing import Any

from django.utils.cache import add_never_cache_headers
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.views import APIView

from ratelimits.drf.classes import APIKeyAuthentication, PlanThrottle


class CallerView(APIView):
    """Knows callers by the site's authenticators and by key. No other DRF default reaches it."""

    renderer_classes = (JSONRenderer,)
    throttle_classes = (PlanThrottle,)
    versioning_class = None

    def get_authenticators(self) -> list[Any]:
        own = super().get_authenticators()
        has_keys = any(isinstance(one, APIKeyAuthentication) for one in own)
        return own if has_keys else [APIKeyAuthentication(), *own]

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        add_never_cache_headers(response)
        return super().finalize_response(request, response, *args, **kwargs)
