"""Kong's declarative configuration: one service, and a route for each ceiling.

The routes are expressions, since those alone can match an address or leave a path out.
"""

import json
import math
import re
from argparse import ArgumentParser
from collections.abc import Iterator

from ratelimits.edge import target
from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge, client_header
from ratelimits.edge.matching.conditions import (
    ALWAYS,
    NEVER,
    Check,
    Condition,
    Syntax,
    Test,
    all_of,
    any_of,
)
from ratelimits.edge.matching.lists import batches
from ratelimits.edge.matching.matcher import Matcher, from_agents, to_hosts
from ratelimits.edge.matching.patterns import glob_as_regex
from ratelimits.edge.target import Json
from ratelimits.policy.rules import ALLOW, BLOCK

_PER_ROUTE = 100  # networks or user agents
_MOST_ALLOWED = 10_000  # Kong compares every request with each of them


def add_arguments(parser: ArgumentParser) -> None:
    target.add_edge_arguments(parser)
    target.add_name_argument(parser)
    target.add_host_argument(parser)
    summary = "Django. Default: http://127.0.0.1:8000."
    parser.add_argument("--upstream", default="127.0.0.1:8000", help=summary)


def render(options: target.Options) -> target.Output:
    edge, name = target.read_edge(options), target.read_name(options)
    matcher, hosts = Matcher(edge, math.inf), to_hosts(target.read_hosts(options))
    found = [route for route in _routes(edge, matcher) if route[1] != NEVER]
    routes = [
        {
            "name": f"{name}-{label}",
            "expression": _SYNTAX.write(all_of(hosts, condition)),
            "priority": len(found) - position,
            "strip_path": False,
            "preserve_host": True,
            "plugins": plugins,
        }
        for position, (label, condition, plugins) in enumerate(found)
    ]
    service = {"name": name, "url": _url(options["upstream"]), "routes": routes}
    text = json.dumps({"_format_version": "3.0", "services": [service]}, indent=2)
    return target.Output(text, [*matcher.notes(), *_notes(edge)])


def _routes(edge: Edge, matcher: Matcher) -> Iterator[tuple[str, Condition, list[Json]]]:
    """Of those that match, the first applies."""
    allowed, blockable = matcher.lists[ALLOW], matcher.blockable()
    if len(allowed) > _MOST_ALLOWED:
        raise ValueError(f"Kong can allow {_MOST_ALLOWED:,} networks, not {len(allowed):,}.")
    for number, networks in enumerate(batches(allowed, _PER_ROUTE), 1):
        yield f"allowed-{number}", any_of(*(Test(Check.LISTED, str(n)) for n in networks)), []

    answer = {"status_code": 403, "content_type": "application/json", "body": edge.blocked_body()}
    for number, agents in enumerate(batches(matcher.agents, _PER_ROUTE), 1):
        refusal = {"name": "request-termination", "config": answer}
        yield f"agents-{number}", all_of(blockable, from_agents(agents)), [refusal]

    denial = {"deny": [str(network) for network in matcher.lists[BLOCK]], "status": 403}
    for label, (ceiling, counted) in matcher.ceilings().items():
        if denial["deny"] and matcher.has_blocks(label):
            restriction = {"name": "ip-restriction", "config": denial}
            yield f"{label}-blocks", all_of(counted, blockable), [restriction, _limit(ceiling)]
        yield label, counted, [_limit(ceiling)]
    yield "exempt", ALWAYS, []


def _limit(ceiling: Ceiling) -> Json:
    config = {
        "second": ceiling.most_in(1),
        "minute": ceiling.most_in(60),
        "limit_by": "ip",
        "policy": "local",
        "fault_tolerant": True,
        "hide_client_headers": True,  # they would replace Django's
        "error_message": ceiling.exceeded,
    }
    return {"name": "rate-limiting", "config": config}


def _test(test: Test) -> str:
    value = test.value
    return {
        Check.PATH_REGEX: f'http.path ~ r#"{value}"#',
        Check.PATH_GLOB: f'http.path ~ r#"{glob_as_regex(value)}"#',
        Check.METHOD: f'http.method == "{value}"',
        Check.HOST: f'http.host == "{value}"',
        Check.HAS_HEADER: f'http.headers.{value.replace("-", "_")} ~ r#"."#',
        Check.AGENT_GLOB: f'lower(http.headers.user_agent) ~ r#"{glob_as_regex(value)}"#',
        Check.AGENT_UP_TO: f'http.headers.user_agent ~ r#"^[ -~]{{0,{value}}}$"#',
        Check.LISTED: f"net.src.ip in {value}",
    }[test.check]


_SYNTAX = Syntax(_test, "&&", "||", "!", 'http.path ^= "/"')


def _url(upstream: str) -> str:
    if not re.fullmatch(r"(https?://)?[\w.:\[\]-]+/?", upstream, re.ASCII):
        raise ValueError("--upstream is a host and a port, such as http://django:8000.")
    return upstream.rstrip("/") if "://" in upstream else f"http://{upstream.rstrip('/')}"


def _notes(edge: Edge) -> Iterator[str]:
    yield "This needs Kong 3.7 or later, with router_flavor = expressions in kong.conf."
    yield "Kong counts on each node, and for each IPv6 address rather than its /64."
    yield "Kong's 429, and its 403 for a blocked network, have Kong's own body."
    if edge.proxies or edge.proxy_is_peer:
        trusted = ",".join(map(str, edge.proxies)) or "0.0.0.0/0,::/0"
        yield (
            f"Set trusted_ips = {trusted}, real_ip_header = {client_header()} and "
            f"real_ip_recursive = {'off' if edge.proxy_is_peer else 'on'} in kong.conf, "
            "or a proxy is one client."
        )
