"""drf-spectacular: the key's security scheme, and this app's own views."""

from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension, OpenApiViewExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import serializers

from ratelimits.conf import conf
from ratelimits.drf.key_serializers import (
    APIKeySerializer,
    IssueAPIKeySerializer,
    RotateAPIKeySerializer,
    SetCapsSerializer,
)

Json = dict[str, Any]


class APIKeyScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "ratelimits.drf.APIKeyAuthentication"
    match_subclasses = True
    name = "apiKeyAuth"

    def get_security_definition(self, auto_schema: AutoSchema) -> Json:
        description = 'Also accepted as "Authorization: Api-Key KEY" or "Bearer KEY".'
        return {
            "type": "apiKey",
            "in": "header",
            "name": conf().API_KEY_HEADER,
            "description": description,
        }


class RateLimitEndpoint(serializers.Serializer[Any]):
    match = serializers.CharField()
    method = serializers.CharField(allow_null=True)
    paths = serializers.ListField(child=serializers.CharField())


class RateLimitOverride(serializers.Serializer[Any]):
    plan_amount = serializers.IntegerField()
    ends_at = serializers.DateTimeField(allow_null=True)


class RateLimit(serializers.Serializer[Any]):
    description = serializers.CharField()
    amount = serializers.IntegerField()
    window = serializers.CharField()
    seconds = serializers.IntegerField(allow_null=True)
    burst = serializers.IntegerField(allow_null=True)
    meter = serializers.CharField()
    label = serializers.CharField(allow_null=True)  # type: ignore[assignment]
    max_overage = serializers.IntegerField(allow_null=True)
    per = serializers.CharField()
    endpoint = RateLimitEndpoint(allow_null=True)
    used = serializers.IntegerField()
    remaining = serializers.IntegerField()
    debt = serializers.IntegerField()
    overage = serializers.IntegerField()
    reset = serializers.IntegerField(allow_null=True)
    reset_at = serializers.DateTimeField(allow_null=True)
    override = RateLimitOverride(allow_null=True)


class RateLimitPlan(serializers.Serializer[Any]):
    slug = serializers.CharField()
    name = serializers.CharField()


class RateLimitUsage(serializers.Serializer[Any]):
    counted_as = serializers.CharField(allow_null=True)
    plan = RateLimitPlan(allow_null=True)
    limits = RateLimit(many=True)
    credits = serializers.DictField(child=serializers.IntegerField())
    degraded = serializers.BooleanField()


class UsageSchema(OpenApiViewExtension):  # type: ignore[no-untyped-call]
    target_class = "ratelimits.views.usage.UsageView"
    match_subclasses = True

    def view_replacement(self) -> Any:
        return _described(self.target, get=extend_schema(responses=RateLimitUsage))


class KeysSchema(OpenApiViewExtension):  # type: ignore[no-untyped-call]
    target_class = "ratelimits.drf.keys.KeyViewSet"
    match_subclasses = True

    def view_replacement(self) -> Any:
        issued = {201: IssuedAPIKeySerializer}
        return _described(
            self.target,
            create=extend_schema(request=IssueAPIKeySerializer, responses=issued),
            rotate=extend_schema(request=RotateAPIKeySerializer, responses=issued),
            caps=extend_schema(request=SetCapsSerializer),
        )


class IssuedAPIKeySerializer(APIKeySerializer):
    secret = serializers.CharField()


def _described(view: Any, **methods: Any) -> Any:
    return extend_schema_view(**methods)(type(view.__name__, (view,), {"__doc__": view.__doc__}))
