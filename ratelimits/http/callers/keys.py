"""The API key that a request carries. An error report shows each frame's variables, so no frame
here keeps the secret, or META, for longer than it must."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import AnonymousUser
from django.db import router
from django.http import HttpRequest
from django.http.request import HttpHeaders
from django.utils.functional import SimpleLazyObject
from django.views.decorators.debug import sensitive_variables

from ratelimits import schemas
from ratelimits.conf import conf
from ratelimits.core import access, refusals
from ratelimits.core.addresses import UNKNOWN
from ratelimits.core.refusals import Refusal
from ratelimits.engine import io
from ratelimits.http.callers.addresses import client_address
from ratelimits.http.site.views import drf_class
from ratelimits.models import tokens
from ratelimits.policy.cache import Policy, SQLUnavailable
from ratelimits.policy.callers import Caller

_in_meta = functools.cache(HttpHeaders.to_wsgi_name)


def has_credentials(request: HttpRequest) -> bool:
    """Of any kind, ours or not."""
    key_header = _in_meta(conf().API_KEY_HEADER)
    return bool(request.META.get(key_header) or request.META.get("HTTP_AUTHORIZATION"))


def presented(request: HttpRequest) -> str | None:
    """The secret. A value that cannot be a key of ours belongs to some other authenticator."""
    secret: str = request.META.get(_in_meta(conf().API_KEY_HEADER), "").strip()
    if secret and (_is_ours(secret) or tokens.IMPORTED.fullmatch(secret)):
        return secret
    if authorization := request.META.get("HTTP_AUTHORIZATION"):
        if isinstance(authorization, bytes):  # from a test client
            authorization = authorization.decode("latin-1")
        scheme, _, secret = authorization.strip().partition(" ")
        scheme, secret = scheme.lower(), secret.strip()
        if (scheme in ("api-key", "bearer") and _is_ours(secret)) or (
            scheme == "api-key" and tokens.IMPORTED.fullmatch(secret)
        ):
            return secret
    return None


def _is_ours(secret: str) -> bool:
    return secret.startswith(conf().API_KEY_PREFIX) or bool(tokens.OURS.fullmatch(secret))


async def check(
    aio: bool, request: HttpRequest, policy: Policy
) -> tuple[Caller | None, Refusal | None]:
    """Whose key it is, and what is wrong with it. Both are None if the request has no key."""
    if holder := verified(request):
        return holder, None
    if (secret := presented(request)) is None:
        return None, None
    digest = tokens.digest(secret)
    del secret
    try:
        holder = policy.keys.get(digest) or await io.blocking(aio, _look_up, request, policy)
    except SQLUnavailable:
        return None, refusals.unavailable()
    if holder is None and _is_another_packages(presented(request) or "", policy):
        return None, None
    if holder and holder.user_id is not None and schemas.of_outsiders():
        holder = None  # here, its user's id is somebody else's
    confined = holder and holder.key and holder.key.networks
    return holder, access.check_key(holder, client_address(request.META) if confined else UNKNOWN)


@sensitive_variables()
def _is_another_packages(secret: str, policy: Policy) -> bool:
    """One that was never imported."""
    return not (_is_ours(secret) or policy.guesses.names_imported_key(secret))


@sensitive_variables()
def _look_up(request: HttpRequest, policy: Policy) -> Caller | None:
    return policy.find_key(presented(request) or "", client_address(request.META).subject)


class LazyKey(SimpleLazyObject):  # type: ignore[type-arg]
    """`request.auth`: the APIKey row, made only if the view reads it."""

    def __init__(self, caller: Caller) -> None:
        assert caller.key
        super().__init__(functools.partial(caller.key.row, caller))
        self.__dict__["caller"] = caller

    def __bool__(self) -> bool:
        return True


class LazyUser(SimpleLazyObject):  # type: ignore[type-arg]
    """A key's user, read from SQL only if the view wants more of it than its id."""

    is_authenticated, is_anonymous = True, False

    def __init__(self, pk: Any) -> None:
        super().__init__(functools.partial(_load_user, pk))
        self.__dict__["pk"] = pk

    def __bool__(self) -> bool:
        return True


def _load_user(pk: Any) -> Any:
    users = get_user_model()  # a replica may not have a new key's new user yet
    return users._default_manager.using(router.db_for_write(users)).get(pk=pk)


def user_of(caller: Caller) -> Any:
    return AnonymousUser() if caller.user_id is None else LazyUser(caller.user_id)


def verified(request: HttpRequest) -> Caller | None:
    """The caller whose key has become `request.auth`."""
    auth = getattr(request, "auth", None)
    return auth.caller if type(auth) is LazyKey else None


def give_to_plain_view(request: Any, caller: Caller, as_user: bool) -> None:
    """Set `request.auth` and, only for a view that asks for keys, `request.user`.

    In a DRF view, its own authenticators decide that.
    """
    if not (request.resolver_match and drf_class(request.resolver_match.func)):
        request.auth = LazyKey(caller)
        if as_user:
            request.__dict__.update(_user_attributes(caller))


@contextlib.contextmanager
def as_key_user(request: Any) -> Iterator[None]:
    """For the site's functions that say who pays: they see a key's user on any plain view."""
    if (caller := verified(request)) is None:
        yield
        return
    restore_user = note_user(request)
    request.__dict__.update(_user_attributes(caller))
    try:
        yield
    finally:
        restore_user()


def note_user(request: Any) -> Callable[[], None]:
    """Return a function that gives the request back the user that it has now."""
    names = {"user", "auser"}
    before = {name: request.__dict__[name] for name in names & request.__dict__.keys()}

    def restore() -> None:
        for name in names - before.keys():
            request.__dict__.pop(name, None)
        request.__dict__.update(before)

    return restore


def _user_attributes(caller: Caller) -> dict[str, Any]:
    user = user_of(caller)

    async def auser() -> Any:
        return user if user.pk is None else await io.blocking(True, _load_user, user.pk)

    return {"user": user, "auser": auser}
