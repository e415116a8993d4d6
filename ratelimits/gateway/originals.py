"""The client's own request, rebuilt from the gateway's question about it."""

import re
from io import BytesIO
from string import punctuation
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest
from django.http.request import HttpHeaders

from ratelimits.conf import conf
from ratelimits.core.addresses import parse
from ratelimits.gateway.guard import BadCall
from ratelimits.policy.networks import network_set

# A refusal is always JSON, and a client's word on how long it has queued is worth nothing. A
# preflight is a call like any other, since nothing here can keep the upstream from working for it.
_DROPPED = (
    "HTTP_ACCESS_CONTROL_REQUEST_METHOD",
    "HTTP_GATEWAY_SECRET",
    "HTTP_ACCEPT",
    "HTTP_X_REQUEST_START",
    "CONTENT_LENGTH",
    "REMOTE_PORT",
)
_FORWARDED_FOR = "HTTP_X_FORWARDED_FOR"
_TARGET = re.compile(r"(?P<path>/[^?#]*)\??(?P<query>[^#]*)")


class RequestLine(NamedTuple):
    method: str
    path: str  # as it was sent
    query: str

    @classmethod
    def from_headers(cls, check: HttpRequest) -> Self:
        method = check.META.get("HTTP_X_FORWARDED_METHOD")
        target = _TARGET.match(check.META.get("HTTP_X_FORWARDED_URI", ""))
        if not (method and target):
            message = "A check needs X-Forwarded-Method, and a path in X-Forwarded-Uri."
            raise BadCall("bad_check", message)
        return cls(method, quote(target["path"].encode("latin-1"), punctuation), target["query"])

    @classmethod
    def from_own(cls, check: HttpRequest, path: str) -> Self:
        """`path` is the end of the check's own, decoded. Most servers also keep it as sent."""
        meta, scope = check.META, getattr(check, "scope", {})
        whole = meta.get("RAW_URI") or meta.get("REQUEST_URI") or ""
        whole = quote(scope.get("raw_path") or whole.encode("latin-1"), punctuation)
        sent = whole.partition("?")[0].removeprefix(check.path.removesuffix(path))
        sent = sent if unquote(sent) == path else quote(path)
        return cls(check.method or "", sent, meta.get("QUERY_STRING", ""))


def original_request(check: HttpRequest, line: RequestLine) -> HttpRequest:
    """It has the client's headers, cookies and user, and no body."""
    meta = {name: value for name, value in check.META.items() if name not in _DROPPED}
    meta |= {
        "REQUEST_METHOD": line.method,
        "SCRIPT_NAME": "",
        "SCRIPT_URL": "",
        "REDIRECT_URL": "",
        "PATH_INFO": unquote(line.path, "latin-1"),
        "QUERY_STRING": line.query,
        "wsgi.input": BytesIO(),
        "wsgi.url_scheme": meta.get("HTTP_X_FORWARDED_PROTO", "http"),
    }
    if host := meta.get("HTTP_X_FORWARDED_HOST"):
        meta["HTTP_HOST"] = host
    request = WSGIRequest(_as_if_direct(meta))
    for name in ("user", "auser", "session"):
        if name in check.__dict__:
            setattr(request, name, getattr(check, name))
    return request


def _as_if_direct(meta: dict[str, Any]) -> dict[str, Any]:
    """The last forwarded address is whoever connected to the gateway, whose secret vouches for
    that much. Its own word on the client counts only if TRUSTED_PROXIES names it."""
    chain = meta.get(_FORWARDED_FOR, "").strip(" ,")
    earlier, _, peer = (part.strip() for part in chain.rpartition(","))
    if not peer:
        raise BadCall("bad_check", "A check needs the client's address in X-Forwarded-For.")
    meta, trusted = meta | {"REMOTE_ADDR": peer}, conf().TRUSTED_PROXIES
    if isinstance(trusted, int):
        if trusted > 1:  # the gateway is the first hop
            return meta | {_FORWARDED_FOR: chain}
    elif network_set(" ".join(trusted)).get(parse(peer).number):
        return meta | {_FORWARDED_FOR: earlier}
    own_header = HttpHeaders.to_wsgi_name(conf().ADDRESS_HEADER)
    claims = (own_header, _FORWARDED_FOR, "HTTP_X_REAL_IP", "HTTP_FORWARDED")
    return {name: value for name, value in meta.items() if name not in claims}
