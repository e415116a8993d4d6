"""Ceilings, rules and bans: maps and zones for `http`, and their use in a `server`."""

import math
import re
from collections.abc import Iterable, Iterator

from django.utils.http import http_date

from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge, client_header
from ratelimits.edge.places import Bucket, Place
from ratelimits.edge.targets.nginx.syntax import block, quoted
from ratelimits.policy.rules import AGENT_LENGTH, ALLOW, BLOCK

_NEVER = 9_999_999_999
# nginx cannot compare numbers. This matches "A:B" where A is above B and both have ten digits:
# after a common prefix, A's next digit is the greater.
_LATER = r"(\d*)(?:" + "|".join(rf"{d}\d*:\g{{1}}[0-{d - 1}]" for d in range(1, 10)) + ")"
_LOGINS = f"(?:{Bucket.LOGIN}|{Bucket.ADMIN_LOGIN})"


class Ceilings:
    """`name` starts each variable and zone, so that one nginx can front several sites."""

    def __init__(self, edge: Edge, name: str) -> None:
        self._edge, self._name, self._v = edge, name, f"${name}_"

    def http(self) -> list[str]:
        head = (
            "# Written by 'manage.py ratelimits_edge nginx'. Run it again when the policy changes."
        )
        return [head, "", *self._places(), *self._rules(), *self._ceilings()]

    def _places(self) -> Iterator[str]:
        *places, last = self._edge.places
        yield "# Each request's bucket, and whether blocks and bans apply to it."
        source = "$request_method $http_access_control_request_method"
        methods = [("~^OPTIONS .", "PREFLIGHT"), ("~^HEAD ", "GET")]
        yield from self._map(source, "method", methods, "$request_method")
        entries = [(_place(place), _treatment(place)) for place in places]
        entries.insert(0, ("~^PREFLIGHT ", "preflight open"))
        yield from self._map(f"{self._v}method $uri", "place", entries, _treatment(last))

    def _rules(self) -> Iterator[str]:
        edge, v = self._edge, self._v
        yield "# Rules and bans, each with the Unix time at which it ends. The long pattern"
        yield "# matches while that time is later than now."
        rulings = (f"{net} {r.action}:{_until(r.until)};" for net, r in edge.networks.items())
        yield from block(f"geo {v}network", rulings)
        actions = [(f"~^{action}:{_LATER}", action) for action in (ALLOW, BLOCK)]
        yield from self._map(f"{v}network:$msec", "rule", [("~^:", "none"), *actions], "ended")
        bans = (f'{net} "{_date(at)}={_until(at)}";' for net, at in edge.bans.items())
        yield from block(f"geo {v}ban", bans)
        yield from self._map(f"{v}ban:$msec", "banned", [(f"~={_LATER}", "1")], "0")

        head = f"~^(?<{v[1:]}head>.{{0,{AGENT_LENGTH}}})"
        yield from self._map("$http_user_agent", "agent", [(head, f"{v}head")], "")
        longest_first = sorted(edge.agents.items(), key=lambda agent: -agent[1])
        agents = [(regex, str(_until(at))) for text, at in longest_first if (regex := _agent(text))]
        yield from self._map(f"{v}agent", "bot_until", agents, "")
        yield from self._map(f"{v}bot_until:$msec", "bot", [(f"~^{_LATER}", "1")], "0")

        credentials = "".join(f"$http_{header.replace('-', '_')}" for header in edge.credentials)
        yield from self._map(credentials, "who", [("", "anonymous")], "known")
        yield "# A network's rule comes first, then a user agent's, then a ban."
        blocks = [(f"~ruled {BLOCK} ", "1"), ("~ruled none 1", "1"), ("~ruled none .1 anon", "1")]
        spared = [("~known$", "0")] if edge.blocks_spare_credentials else []
        source = f"{v}place {v}rule {v}bot{v}banned {v}who"
        yield from self._map(source, "blocked", spared + blocks, "0")
        yield "# nginx cannot subtract, so the Retry-After of a ban is a date."
        ends = [(f"~^none 0 (?<{v[1:]}date>.+)=", f"{v}date")]
        yield from self._map(f"{v}rule {v}bot {v}ban", "ban_ends", ends, "")

    def _ceilings(self) -> Iterator[str]:
        edge, v = self._edge, self._v
        yield "# An IPv6 /64 is one client. An empty key is not counted."
        clients = [
            (rf"~(?s)^\x00{{10}}\xff\xff(?<{v[1:]}v4>.{{4}})", f"{v}v4"),
            (rf"~(?s)^(?<{v[1:]}v6>.{{8}})", f"{v}v6"),
        ]
        yield from self._map("$binary_remote_addr", "client", clients, "$binary_remote_addr")
        source, key = f"{v}rule {v}place", f"${{{v[1:]}bucket}}{v}client"
        buckets = [(f"~^{ALLOW} ", ""), (f"~ {Bucket.EXEMPT} ", "")]
        buckets += [(rf"~ (?<{v[1:]}word>\w+) ", f"{v}word")]
        yield from self._map(source, "bucket", buckets, "")
        yield from self._map(f"{v}bucket", "key", [("", ""), (f"~^{_LOGINS}$", "")], key)
        yield from self._map(f"{v}bucket", "login_key", [(f"~^{_LOGINS}$", key)], "")
        for zone, ceiling in (("", edge.ceiling), ("login_", edge.login_ceiling)):
            size = f"zone={self._name}_{zone}zone:10m rate={ceiling.per_minute}r/m"
            yield f"limit_req_zone {v}{zone}key {size};"
        waits = [(f"~^{_LOGINS}$", str(_wait(edge.login_ceiling)))]
        yield from self._map(f"{v}bucket", "wait", waits, str(_wait(edge.ceiling)))

    def server(self) -> Iterator[str]:
        edge, name, v = self._edge, self._name, self._v
        trusted = ["0.0.0.0/0", "::/0"] if edge.proxy_is_peer else edge.proxies
        if trusted:
            yield from (f"set_real_ip_from {network};" for network in trusted)
            yield f"real_ip_header {client_header()};"
            yield f"real_ip_recursive {'off' if edge.proxy_is_peer else 'on'};"
            yield ""
        yield from block(f"if ({v}blocked)", [f"rewrite ^ /.{name}/blocked last;"])
        for zone, ceiling in (("", edge.ceiling), ("login_", edge.login_ceiling)):
            # nginx's burst is what may come on top of the first request.
            burst = f" burst={ceiling.burst - 1} nodelay" if ceiling.burst > 1 else ""
            yield f"limit_req zone={name}_{zone}zone{burst};"
        yield "limit_req_status 429;"
        yield "limit_req_log_level info;"
        yield f"error_page 429 = @{name}_refused;"
        yield ""
        json = [
            "types {}",
            "default_type application/json;",
            "add_header Cache-Control no-store always;",
            "add_header Access-Control-Allow-Origin * always;",
            "add_header Access-Control-Expose-Headers Retry-After always;",
        ]
        wait = f"add_header Retry-After {v}ban_ends always;"
        blocked = ["internal;", *json, wait, _answer(403, edge.blocked_body())]
        yield from block(f"location = /.{name}/blocked", blocked)
        login, site = (
            _answer(429, edge.refusal_body(ceiling, _wait(ceiling)))
            for ceiling in (edge.login_ceiling, edge.ceiling)
        )
        refused = [
            *json,
            f"add_header Retry-After {v}wait always;",
            *block(f"if ({v}login_key)", [login]),
            site,
        ]
        yield from block(f"location @{name}_refused", refused)

    def _map(
        self, source: str, variable: str, entries: Iterable[tuple[str, str]], default: str
    ) -> Iterator[str]:
        lines = [f"{quoted(key)} {quoted(value)};" for key, value in entries]
        head = f"map {quoted(source)} {self._v}{variable}"
        return block(head, [*lines, f"default {quoted(default)};"])


def _place(place: Place) -> str:
    methods = f"(?:{'|'.join(place.methods)})" if place.methods else r"\S+"
    return f"~^{methods} {place.pattern}"


def _treatment(place: Place) -> str:
    return f"{place.treatment.bucket} {'ruled' if place.treatment.ruled else 'open'}"


def _agent(pattern: str) -> str | None:
    """None for one that no header can match. Atomic groups keep matching linear."""
    parts = [part for part in pattern.split("*") if part]
    if len("".join(parts)) > AGENT_LENGTH or max(pattern) > "\xff":
        return None
    texts = (re.sub(r"[^a-z0-9 /_-]", lambda c: rf"\x{ord(c[0]):02x}", part) for part in parts)
    return "~*^" + "".join(f"(?>.*?{text})" for text in texts)


def _wait(ceiling: Ceiling) -> int:
    """nginx keeps its rate in whole thousandths of a request a second, rounded down."""
    return math.ceil(1000 / (ceiling.per_minute * 1000 // 60))


def _until(moment: float) -> int:
    return int(min(moment, _NEVER))


def _date(moment: float) -> str:
    return http_date(math.ceil(min(moment, _NEVER)))


def _answer(status: int, json: str) -> str:
    body = quoted(json, "'")
    return f"return {status} {body};"
