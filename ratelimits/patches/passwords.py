"""Limiting `authenticate()`. Nothing else runs before a password check, and a backend of our own
would break `login()` on sites that count on having just one."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import Error
from django.http.request import split_domain_port
from django.views.decorators.debug import sensitive_variables

from ratelimits.engine import io
from ratelimits.http.callers import browsers, names
from ratelimits.http.callers.origins import origin_of
from ratelimits.http.logins import Login, Serving, serving
from ratelimits.logins import captcha
from ratelimits.logins.attempts import Attempt
from ratelimits.logins.names import digests, name_in
from ratelimits.patches.patch import Patch


def _guard_backends(
    original: Any, request: Any, /, **credentials: Any
) -> Iterable[tuple[Any, str]]:
    backends: list[tuple[Any, str]] = list(original(request, **credentials))
    current = serving.get()
    if current is None or credentials.keys() <= {"remote_user"}:  # nothing here can be guessed
        return backends
    check = Check(current, credentials)
    return [
        (Guarded(backend, check, first=number == 1, last=number == len(backends)), path)
        for number, (backend, path) in enumerate(backends, 1)
    ]


class Check:
    """One call of `authenticate()`, during the request that the middleware is serving."""

    def __init__(self, current: Serving, credentials: Mapping[str, Any]) -> None:
        self._request, self._logins = current
        name = name_in(credentials)
        named = digests(name.text) if name else []
        browser = browsers.id_of(self._request, named)
        self._attempt = Attempt(name, named, origin_of(self._request), browser)
        self._to_remember = [] if browser and len(named) == 1 else named

    async def begin(self, aio: bool) -> None:
        """Raises PermissionDenied, which stops `authenticate()`, when there is no room."""
        if refusal := await self._attempt.begin(aio, self._solution):
            self._logins.append(Login([], False, refusal))
            raise PermissionDenied

    async def end(self, aio: bool, succeeded: bool | None) -> None:
        self._logins.append(Login(self._to_remember, bool(succeeded)))
        await self._attempt.end(aio, succeeded)

    def _solution(self, field: str) -> captcha.Solution:
        token = self._request.META.get("HTTP_X_CAPTCHA_TOKEN") or names.field(self._request, field)
        host = split_domain_port(self._request.get_host())[0] if token else ""
        return captcha.Solution(str(token or ""), host)


class Guarded:
    """Stands in for one authentication backend during one check."""

    def __init__(self, backend: Any, check: Check, first: bool, last: bool) -> None:
        self._backend, self._check, self._first, self._last = backend, check, first, last

    @sensitive_variables()
    def authenticate(self, request: Any, **credentials: Any) -> Any:
        return io.run(self._ask(False, request, credentials))

    @sensitive_variables()
    async def aauthenticate(self, request: Any, **credentials: Any) -> Any:
        return await self._ask(True, request, credentials)

    @sensitive_variables()
    async def _ask(self, aio: bool, request: Any, credentials: dict[str, Any]) -> Any:
        check, backend = self._check, self._backend
        if self._first:
            await check.begin(aio)
        try:
            if aio:
                user = await backend.aauthenticate(request, **credentials)
            else:
                user = backend.authenticate(request, **credentials)
        except BaseException as error:
            # Some backends say no by raising. Only an SQL error is surely no verdict.
            await check.end(aio, None if isinstance(error, Error) else False)
            raise
        if user is not None or self._last:
            await check.end(aio, user is not None)
        return user


PATCHES = [
    Patch("django.contrib.auth", "_get_compatible_backends", _guard_backends, has_secrets=True)
]
