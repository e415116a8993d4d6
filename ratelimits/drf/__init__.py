"""Django REST framework: the throttle, the authenticator and the permissions."""

from ratelimits.drf.classes import APIKeyAuthentication, HasAPIKey, HasScopes, PlanThrottle

__all__ = ["APIKeyAuthentication", "HasAPIKey", "HasScopes", "PlanThrottle"]
