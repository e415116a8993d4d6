"""Where a gateway sends its checks and its calls, and what else those targets share."""

import json
import re
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import NamedTuple, Self

from django.conf import settings
from django.http.request import validate_host
from django.urls import NoReverseMatch, reverse

from ratelimits.conf import conf
from ratelimits.edge.target import Options
from ratelimits.models.policy.limits import MAX_DELAY

SECRET_VARIABLE = "RATELIMITS_GATEWAY_SECRET"  # in the gateway's environment
TIMEOUT = MAX_DELAY + 5  # seconds; a limit may hold a call for its turn
_SERVER = re.compile(r"(?:http://)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?", re.ASCII)
_CANNOT = (
    "Through a gateway, concurrency limits and limits per account named do not apply, endpoints "
    "are matched by path only, and each call is charged as a success."
)


class Server(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _SERVER.fullmatch(text.strip().lower())
        if not found or not 0 < int(found[2] or 80) < 65536:
            raise ValueError(f"{text!r} is not a plain HTTP server, such as 10.0.0.5:8000.")
        return cls(found[1], int(found[2] or 80))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Check(NamedTuple):
    django: Server
    path: str  # where ratelimits.gateway.urls is included
    notes: list[str]


def add_django_argument(parser: ArgumentParser) -> None:
    summary = "Where Django answers checks. Default: 127.0.0.1:8000."
    parser.add_argument("--django", default="127.0.0.1:8000", help=summary)


def add_upstream_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--upstream", required=True, help="The service, such as 10.0.0.5:3000.")


def read_listen(options: Options) -> Server:
    """A port, or an address and a port."""
    text = options["listen"].strip().removeprefix(":")
    return Server.parse(f"0.0.0.0:{text}" if text.isdecimal() else text)


def read_check(options: Options, sets_host: bool = True) -> Check:
    """`sets_host` is whether a check's Host header names Django, and not what the client did."""
    try:
        path = reverse("ratelimits_gateway:check")
    except NoReverseMatch:
        raise ValueError(
            'Add path("check/", include("ratelimits.gateway.urls")) to your URLs.'
        ) from None
    if not re.fullmatch(r"[\w./-]+", path, re.ASCII):
        raise ValueError(f"Include the gateway's URLs at a plainer path than {path!r}.")
    django = Server.parse(options["django"])
    return Check(django, path, [_CANNOT, *_obstacles(django.host if sets_host else None, path)])


def _obstacles(host: str | None, path: str) -> Iterator[str]:
    """Settings under which Django would refuse every check."""
    if not conf().GATEWAY_SECRET:
        yield 'Set RATELIMITS["GATEWAY_SECRET"], or every call will be refused.'
    if host is None and "*" not in settings.ALLOWED_HOSTS:
        yield "Each check has the client's Host, so ALLOWED_HOSTS must list the service's names."
    elif host and settings.ALLOWED_HOSTS and not validate_host(host, settings.ALLOWED_HOSTS):
        yield f"Add {host!r} to ALLOWED_HOSTS, since the checks are sent to that name."
    spared = any(re.search(pattern, path[1:]) for pattern in settings.SECURE_REDIRECT_EXEMPT)
    if settings.SECURE_SSL_REDIRECT and not spared:
        yield f"Add '^{path[1:]}' to SECURE_REDIRECT_EXEMPT, since the checks use plain HTTP."


def as_yaml(target: str, document: object) -> str:
    """In the form of JSON, which is YAML too and leaves no doubt about what is text."""
    return f"# Written by 'manage.py ratelimits_edge {target}'.\n{json.dumps(document, indent=2)}\n"
