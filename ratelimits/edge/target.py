"""What a module in `targets/` must have, and the options that targets share."""

import re
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge, describe
from ratelimits.models.base import read_networks

Options = Mapping[str, Any]
Json = dict[str, Any]


class Output(NamedTuple):
    text: str
    notes: Sequence[str] = ()  # for stderr: what the target cannot express, and what to watch


class Target(Protocol):
    """A module. The first line of its docstring is its help."""

    def add_arguments(self, parser: ArgumentParser) -> None: ...

    def render(self, options: Options) -> Output:
        """Raises ValueError, with a message for whoever ran the command."""


def add_edge_arguments(parser: ArgumentParser) -> None:
    """The options that `read_edge` reads."""
    add = parser.add_argument
    add("--rate", help="The ceiling for one address. Default: from the largest plan.")
    add("--burst", type=int, help="How many may come at once under --rate.")
    add("--headroom", type=float, default=2, help="Times the largest plan. Default: 2.")
    add("--login-rate", help="The ceiling on login paths. Default: 60/minute, 20 at once.")
    add("--login-burst", type=int, help="How many may come at once under --login-rate.")
    add("--proxies", help='Networks in front of the edge, or "". Default: TRUSTED_PROXIES.')


def add_name_argument(parser: ArgumentParser) -> None:
    summary = "Starts the name of everything that is made. Default: ratelimits."
    parser.add_argument("--name", default="ratelimits", help=summary)


def read_name(options: Options) -> str:
    name: str = options["name"]
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,19}", name):
        raise ValueError("The name is up to 20 small letters, digits and underscores.")
    return name


def add_host_argument(parser: ArgumentParser) -> None:
    summary = "A host name that Django serves; may be repeated. Default: any."
    parser.add_argument("--host", action="append", default=[], help=summary)


def read_hosts(options: Options) -> list[str]:
    hosts = sorted({host.strip().lower() for host in options["host"]})
    for host in hosts:
        if not re.fullmatch(r"[a-z0-9_.-]{1,253}", host):
            raise ValueError(f"{host!r} is not a host name, such as api.example.com.")
    return hosts


def read_edge(options: Options) -> Edge:
    ceilings = []
    for prefix in ("", "login_"):
        rate, burst = options[f"{prefix}rate"], options[f"{prefix}burst"]
        if rate is None and burst is not None:
            raise ValueError(f"--{prefix}burst needs --{prefix}rate.".replace("_", "-"))
        ceilings.append(None if rate is None else Ceiling.parse(rate, burst))
    proxies = None if options["proxies"] is None else read_networks(options["proxies"])
    return describe(ceilings[0], ceilings[1], options["headroom"], proxies)
