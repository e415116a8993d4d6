"""Who is calling: a tenant that the site names, else a key's account, a user, an OAuth2
application, or an address."""

import contextlib
import logging
from typing import Any

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject
from django.utils.module_loading import import_string

from ratelimits import runtime, schemas
from ratelimits.conf import conf
from ratelimits.engine import io
from ratelimits.http.callers.addresses import anonymous_caller
from ratelimits.http.site.functions import call_site
from ratelimits.http.site.stack import only_sessions_sign_in
from ratelimits.models.applications import provider_is_installed
from ratelimits.policy.cache import Policy
from ratelimits.policy.callers import Caller, Tenant, lone_application
from ratelimits.reporting.notices import notices
from ratelimits.subjects import Kind

_has_oauth = runtime.shared(provider_is_installed)


async def identify(
    aio: bool, request: HttpRequest, view_request: Any, policy: Policy, keyed: Caller | None
) -> Caller:
    """`keyed` is the holder of the request's key, if it has a valid one. Raises SQLUnavailable."""
    caller = keyed
    if caller is None and (view_request is not request or _may_be_signed_in(request)):
        caller = await _signed_in(aio, request, view_request, policy)
    if caller is None and _has_oauth() and (pk := _application_id(request, view_request)):
        caller = await _application(aio, policy, pk)
    caller = caller or anonymous_caller(request.META)
    if (path := conf().IDENTIFY) and not (caller.account and caller.account.suspended):
        return await _as_tenant(aio, view_request, policy, caller, path)
    return caller


def _may_be_signed_in(request: HttpRequest) -> bool:
    """Without loading the user, which under ASGI costs a thread hop."""
    user = getattr(request, "user", None)
    if type(user) is SimpleLazyObject and only_sessions_sign_in():
        return _has_session(request)
    return user is not None


def _has_session(request: HttpRequest) -> bool:
    return "HTTP_COOKIE" in request.META and settings.SESSION_COOKIE_NAME in request.COOKIES


async def _signed_in(
    aio: bool, request: HttpRequest, view_request: Any, policy: Policy
) -> Caller | None:
    session = getattr(request, "session", None) if view_request is request else None
    untouched = session is not None and not session.accessed and not _has_session(request)
    user_id, is_row = await io.blocking(aio, principal, view_request)
    if user_id is None:
        if untouched:
            _untouch_session(request)
        return None
    if is_row:
        return policy.users.get(user_id) or await io.blocking(aio, _member, policy, user_id)
    return Caller(Kind.USER.of(user_id), None, None, user_id)


def _untouch_session(request: Any) -> None:
    """Our look at the user must not make the response vary on cookies. The view's still does."""
    user, session = request.user, request.session

    def load() -> Any:
        session.accessed = True
        return user

    session.accessed, request.user = False, SimpleLazyObject(load)


async def _as_tenant(
    aio: bool, view_request: Any, policy: Policy, caller: Caller, path: str
) -> Caller:
    tenant = await call_site(aio, import_string(path), view_request)
    if isinstance(tenant, Tenant):
        if tenant.plan and tenant.plan not in policy.snapshot.by_slug:
            message = "IDENTIFY named the plan %r, which does not exist."
            notices().log(logging.ERROR, message, tenant.plan)
        return caller.as_tenant(tenant)
    if tenant is not None:
        notices().log(logging.ERROR, "%s must return a limiter.Tenant or None.", path)
    return caller


def principal(request: Any) -> tuple[Any, bool]:
    """The id of whoever is signed in, and whether it is a primary key of the user model.

    DRF's authenticators may give any object, such as a device or the claims of a token.
    """
    try:
        user = request.user
        if not (user and user.is_authenticated):
            return None, False
    except Exception:  # SQL or the cache is down, or DRF rejects the credentials: the view's affair
        return None, False
    user_id, is_row = _id_of(user)
    if user_id is not None and (schema := schemas.of_outsiders()):
        return f"{schema}:{user_id}", False
    return user_id, is_row


def _id_of(user: Any) -> tuple[Any, bool]:
    users = get_user_model()
    if isinstance(user, users):
        return user.pk, True
    if isinstance(user, Model):
        return f"{user._meta.label}:{user.pk}", False
    if (pk := getattr(user, "pk", None)) is None:
        name = getattr(user, "id", None) or getattr(user, "username", None)
        return name and f"{type(user).__name__}:{name}", False
    try:
        pk = users._meta.pk.to_python(pk)
        users._meta.pk.run_validators(pk)
    except ValidationError:
        return str(pk), False
    return pk, True


def _application_id(request: HttpRequest, view_request: Any) -> Any:
    """Whose client-credentials token django-oauth-toolkit has found, in DRF or its middleware."""
    token = getattr(request, "access_token", None)
    if view_request is not request:
        with contextlib.suppress(Exception):  # as in `principal`
            token = view_request.auth or token
    if token is None:
        return None
    from oauth2_provider.models import AbstractAccessToken

    is_its_own = isinstance(token, AbstractAccessToken) and token.user_id is None
    return token.application_id if is_its_own and token.is_valid() else None


async def _application(aio: bool, policy: Policy, pk: Any) -> Caller:
    if schemas.layout().applications_apart and schemas.current() != schemas.home():
        return lone_application(f"{schemas.current()}:{pk}")
    known = policy.applications.get(pk)
    known = known or await io.blocking(aio, policy.find, policy.applications, pk)
    return known or lone_application(pk)


def _member(policy: Policy, user_id: Any) -> Caller:
    return policy.find(policy.users, user_id) or Caller(Kind.USER.of(user_id), None, None, user_id)
