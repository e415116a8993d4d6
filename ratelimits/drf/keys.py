"""Opt-in views with which an account's members list, issue, rotate and revoke its keys."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables
from rest_framework import exceptions, mixins, viewsets
from rest_framework.decorators import action
from rest_framework.pagination import LimitOffsetPagination
from rest_framework.parsers import FormParser, JSONParser, MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from ratelimits.decorators import cost, exempt, rate_limit
from ratelimits.drf.base import CallerView
from ratelimits.drf.grants import Grant
from ratelimits.drf.key_serializers import (
    APIKeySerializer,
    IssueAPIKeySerializer,
    RotateAPIKeySerializer,
)
from ratelimits.models import Account, APIKey
from ratelimits.models.base import read_scopes
from ratelimits.models.changes import acting
from ratelimits.policy.cache import database

_DAILY_CHURN = 5  # an account may be given this many times `max_keys` in a day


class Conflict(exceptions.APIException):
    status_code, default_code = 409, "conflict"


class _Pages(LimitOffsetPagination):
    default_limit = max_limit = 100


# No plan applies, and each key has its own budget: a leaked key must not get in the way of
# its being revoked.
@exempt
@cost(0)
@rate_limit("120/minute", per="key", group="ratelimits.keys")
class KeyViewSet(
    CallerView, mixins.ListModelMixin, mixins.RetrieveModelMixin, viewsets.GenericViewSet[APIKey]
):
    """Your account's API keys."""

    scopes: Sequence[str] = ()
    max_keys = 20
    max_lifetime: timedelta | None = None

    permission_classes = ()
    parser_classes = (JSONParser, FormParser, MultiPartParser)
    serializer_class = APIKeySerializer
    pagination_class = _Pages
    filter_backends = ()
    queryset = APIKey.objects.none()
    grant: Grant

    def offered_scopes(self) -> Iterable[str]:
        """What this caller may put on a key. Override it to go by `self.request`."""
        return self.scopes

    def check_permissions(self, request: Request) -> None:
        super().check_permissions(request)
        self.grant = Grant.of(request, read_scopes(self.offered_scopes()), self.max_lifetime)

    def get_queryset(self) -> QuerySet[APIKey]:
        keys = APIKey.objects.using(database()).filter(account=self.grant.account)
        return keys.select_related("user")

    @sensitive_variables()
    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """Issue a key. Its secret is shown this once."""
        asked = IssueAPIKeySerializer(data=request.data, context={"grant": self.grant})
        asked.is_valid(raise_exception=True)
        with self._room_for_one(self.max_keys):
            key, secret = APIKey.objects.issue(**asked.validated_data, by=self.grant.author)
        return Response({**APIKeySerializer(key).data, "secret": secret}, 201)

    @action(detail=True, methods=["post"])
    @sensitive_variables()
    def rotate(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """Issue a key's successor. The old secret works until the overlap ends."""
        old, grant = self.get_object(), self.grant
        asked = RotateAPIKeySerializer(data=request.data)
        asked.is_valid(raise_exception=True)
        grant.check_rotate(old)
        if not old.is_active:
            raise Conflict(_("This key has expired or been revoked. Issue a new one."))
        overlap = timedelta(seconds=asked.validated_data["overlap_seconds"])
        with self._room_for_one(2 * self.max_keys):  # each key beside the one that it replaces
            key, secret = old.rotate(overlap, by=grant.author)
            if grant.outlasted_by(key.expires_at):
                key.expires_at = grant.until
                with acting(grant.author):
                    key.save(update_fields=["expires_at"])
        return Response({**APIKeySerializer(key).data, "secret": secret}, 201)

    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """Revoke a key for good."""
        key = self.get_object()
        self.grant.check_revoke(key)
        key.revoke(by=self.grant.author)
        return Response(status=204)

    @contextmanager
    def _room_for_one(self, most: int) -> Iterator[None]:
        keys, now = self.get_queryset(), timezone.now()
        try:
            with transaction.atomic(database()):
                # Writing to the account's row makes parallel calls take turns on any database.
                account = Account.objects.filter(pk=self.grant.account.pk)
                account.update(suspended=F("suspended"))
                active = keys.filter(Q(expires_at=None) | Q(expires_at__gt=now), revoked_at=None)
                if active.count() >= most:
                    message = _("The account may have %(most)d active keys. Revoke one first.")
                    raise Conflict(message % {"most": most}, "too_many_keys")
                recent = keys.filter(created_at__gt=now - timedelta(days=1))
                if recent.count() >= _DAILY_CHURN * self.max_keys:
                    message = _("The account has been issued too many keys in the past day.")
                    raise Conflict(message, "too_many_keys")
                yield
        except ValidationError as error:
            raise Conflict(" ".join(error.messages)) from None


def key_urls(view: type[KeyViewSet] = KeyViewSet, **options: Any) -> list[URLPattern]:
    """For `include()`. The options are the view's: `scopes`, `max_keys`, `max_lifetime`."""
    read_scopes(options.get("scopes", view.scopes))  # a mistake shows at start-up
    routes: list[tuple[str, str, dict[str, Any]]] = [
        ("", "list", {"get": "list", "post": "create"}),
        ("<int:pk>/", "detail", {"get": "retrieve", "delete": "destroy"}),
        ("<int:pk>/rotate/", "rotate", {"post": "rotate"}),
    ]
    return [
        path(route, view.as_view(actions, **options), name=f"ratelimits-key-{name}")
        for route, name, actions in routes
    ]


urlpatterns = key_urls()
