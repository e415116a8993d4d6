"""What the key views take and give."""

from collections.abc import Mapping
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Any

from django.utils import timezone
from django.utils.translation import gettext as _
from rest_framework import serializers

from ratelimits.drf.grants import Grant, earliest
from ratelimits.models import APIKey
from ratelimits.models.base import read_networks, read_scopes
from ratelimits.models.keys import OVERLAP, default_expiry

MAX_ITEMS = 100
MAX_OVERLAP_DAYS = 30


class APIKeySerializer(serializers.Serializer[APIKey]):
    id = serializers.IntegerField()
    name = serializers.CharField()
    hint = serializers.CharField()
    user = serializers.CharField(source="user.get_username", default=None, allow_null=True)
    scopes = serializers.ListField(child=serializers.CharField())
    networks = serializers.SerializerMethodField()
    active = serializers.BooleanField(source="is_active")
    created_at = serializers.DateTimeField()
    expires_at = serializers.DateTimeField(allow_null=True)
    rotated_at = serializers.DateTimeField(allow_null=True)
    revoked_at = serializers.DateTimeField(allow_null=True)
    last_used_at = serializers.DateTimeField(allow_null=True)

    def get_networks(self, key: APIKey) -> list[str]:
        """Without the comments that staff may have left."""
        return [str(network) for network in read_networks(key.networks)]


class _Strict(serializers.Serializer[Any]):
    """A misspelt restriction must not quietly give a key with none."""

    def to_internal_value(self, data: Any) -> Any:
        given = set(data) if isinstance(data, Mapping) else set()
        if unknown := sorted(given - {*self.fields, "csrfmiddlewaretoken"})[:10]:
            message = _("There is no such field. Use: %(fields)s.")
            message %= {"fields": ", ".join(self.fields)}
            raise serializers.ValidationError({name[:100]: [message] for name in unknown})
        return super().to_internal_value(data)


class TextsField(serializers.ListField):
    """A list, or one string that holds it."""

    child = serializers.CharField(max_length=2000, allow_blank=True)

    def to_internal_value(self, data: Any) -> Any:
        data = [data] if isinstance(data, str) else data
        if isinstance(data, list) and len(data) > MAX_ITEMS:
            self.fail("max_length", max_length=MAX_ITEMS)
        return super().to_internal_value(data)


class ExpiryField(serializers.DateTimeField):
    def enforce_timezone(self, value: datetime) -> datetime:
        if not MINYEAR < value.year < MAXYEAR:  # those overflow in some time zones
            raise serializers.ValidationError(_("This is too far off. Give null for never."))
        return super().enforce_timezone(value)


class IssueAPIKeySerializer(_Strict):
    name = serializers.CharField(max_length=100)
    scopes = TextsField(required=False)
    networks = TextsField(required=False)
    expires_at = ExpiryField(required=False, allow_null=True)
    as_user = serializers.BooleanField(required=False, allow_null=True)

    def validate_scopes(self, given: list[str]) -> list[str]:
        return read_scopes(given)

    def validate_networks(self, given: list[str]) -> list[Any]:
        networks = read_networks("\n".join(given))
        if len(networks) > MAX_ITEMS:
            raise serializers.ValidationError(_("Give at most 100 networks."))
        return networks

    def validate_expires_at(self, moment: datetime | None) -> datetime | None:
        grant: Grant = self.context["grant"]
        if moment and moment <= timezone.now():
            raise serializers.ValidationError(_("This is in the past."))
        if grant.until and grant.outlasted_by(moment):
            message = _("A key that you issue must expire by %(moment)s.")
            raise serializers.ValidationError(message % {"moment": grant.until.isoformat()})
        return moment

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `APIKey.objects.issue`."""
        grant: Grant = self.context["grant"]
        scopes, networks = attrs.get("scopes", []), attrs.get("networks", grant.networks)
        errors = grant.excess(scopes, networks)
        if attrs.get("as_user") and grant.user is None:
            errors["as_user"] = _("The key that you use acts as no user.")
        if errors:
            raise serializers.ValidationError(errors)
        return {
            "account": grant.account,
            "name": attrs["name"],
            "user": None if attrs.get("as_user") is False else grant.user,
            "scopes": scopes,
            "networks": "\n".join(map(str, networks)),
            "expires_at": attrs.get("expires_at", earliest(default_expiry(), grant.until)),
        }


class RotateAPIKeySerializer(_Strict):
    overlap_seconds = serializers.IntegerField(
        min_value=0, max_value=MAX_OVERLAP_DAYS * 86400, default=int(OVERLAP.total_seconds())
    )
