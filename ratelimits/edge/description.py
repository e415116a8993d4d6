"""What an edge should enforce, in terms that belong to no one proxy."""

import ipaddress
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ratelimits import models
from ratelimits.conf import conf
from ratelimits.core import refusals
from ratelimits.core.refusals import Refusal
from ratelimits.edge.ceilings import Ceiling, derive
from ratelimits.edge.places import Place, places
from ratelimits.engine import io
from ratelimits.http.responses import answer
from ratelimits.http.site.catalog import request_to
from ratelimits.models.base import Network, read_networks
from ratelimits.policy.cache import database
from ratelimits.policy.rules import ALLOW, BLOCK, Rules
from ratelimits.policy.snapshot import Rows, Snapshot
from ratelimits.subjects import Subject

LOGIN = Ceiling(per_minute=60, burst=20)


class Ruling(NamedTuple):
    action: str
    until: float  # a Unix time, or infinity. After it, the edge leaves the address to Django.


@dataclass(frozen=True)
class Edge:
    ceiling: Ceiling  # for one IPv4 address, or one IPv6 /64
    login_ceiling: Ceiling
    places: list[Place]  # the first that matches applies, and the last matches anything
    networks: dict[Network, Ruling]  # the narrowest applies
    lasting: dict[Network, str]  # the actions, less the blocks that end, for an edge with no clock
    agents: dict[str, float]  # blocked until then, where no network's rule applies
    bans: dict[Network, float]  # until then, where no rule applies and there are no credentials
    credentials: tuple[str, ...]  # the headers that may hold some, in lower case
    blocks_spare_credentials: bool  # an account is allowed, and only Django can tell whose they are
    proxies: list[Network]  # whose `client_header()` is believed
    proxy_is_peer: bool  # instead: whoever connects is a proxy, and the only one
    notes: list[str]  # for whoever deploys it

    def refusal_body(self, ceiling: Ceiling, retry_after: int) -> str:
        return json_body(Refusal(429, "rate_limit_exceeded", ceiling.exceeded, retry_after))

    def blocked_body(self) -> str:
        return json_body(refusals.blocked())


def describe(
    ceiling: Ceiling | None = None,
    login_ceiling: Ceiling | None = None,
    headroom: float = 2,
    proxies: list[Network] | None = None,
) -> Edge:
    """From the policy in SQL. Raises ValueError, with a message, if more must be given."""
    snapshot = Snapshot(Rows.read(database()))
    notes: list[str] = []
    if ceiling is None:
        ceiling, notes = derive(snapshot, headroom)
    if login_ceiling is None:
        login_ceiling = Ceiling(*map(min, LOGIN, ceiling))

    access = Rules.read(database())
    rules = access.rows
    agents: dict[str, float] = {}
    for row in rules:
        for pattern in row.patterns if row.action == BLOCK else ():
            agents[pattern] = max(_ruling(row).until, agents.get(pattern, 0))
    allows_accounts = any(row.account_id and row.action == ALLOW for row in rules)
    if allows_accounts:
        notes.append("Accounts with an allow rule are held to the ceiling, unless their networks "
                     "are allowed too.")  # fmt: skip

    trusted, is_peer = (proxies, False) if proxies is not None else _trusted_proxies()
    return Edge(
        ceiling=ceiling,
        login_ceiling=login_ceiling,
        places=places(snapshot),
        networks=_networks(rules),
        lasting=lasting(rules),
        agents=agents,
        bans=dict(_bans(access)),
        credentials=(*key_headers(), "cookie"),
        blocks_spare_credentials=allows_accounts,
        proxies=trusted,
        proxy_is_peer=is_peer,
        notes=notes,
    )


def key_headers() -> tuple[str, ...]:
    """In lower case, and in the order in which Django reads them."""
    return conf().API_KEY_HEADER.lower(), "authorization"


def client_header() -> str:
    """In which the proxies before the edge name the client. No edge can read Forwarded."""
    header = conf().ADDRESS_HEADER
    return "X-Forwarded-For" if header.lower() == "forwarded" else header


def lasting(rules: Iterable[models.Rule]) -> dict[Network, str]:
    networks = _networks(row for row in rules if row.action == ALLOW or not row.expires_at)
    return {network: ruling.action for network, ruling in networks.items()}


def _networks(rules: Iterable[models.Rule]) -> dict[Network, Ruling]:
    networks: dict[Network, Ruling] = {}
    for row in rules:
        ruling = _ruling(row)
        for network in read_networks(row.networks):
            networks[network] = max(ruling, networks.get(network, ruling), key=_strength)
    return networks


def _ruling(row: models.Rule) -> Ruling:
    return Ruling(row.action, row.expires_at.timestamp() if row.expires_at else math.inf)


def _strength(ruling: Ruling) -> tuple[bool, float]:
    return ruling.action == BLOCK, ruling.until


def _bans(rules: Rules) -> Iterator[tuple[Network, float]]:
    if not conf().IDENTIFY:  # which may know a tenant by anything, and no ban stops a tenant
        for subject, until in rules.bans.items():
            yield ipaddress.ip_network(Subject(subject).id, strict=False), until


def _trusted_proxies() -> tuple[list[Network], bool]:
    """Of Django's hops, the nearest is the edge itself."""
    setting = conf().TRUSTED_PROXIES
    if not isinstance(setting, int):
        return read_networks(setting), False
    if setting > 2:
        raise ValueError(
            f"TRUSTED_PROXIES counts {setting} hops, and the edge can only skip several proxies "
            "by their addresses. Name their networks with --proxies."
        )
    return [], setting == 2


def json_body(refusal: Refusal) -> str:
    """With no $ or {{, which proxies and templates would take for the start of a variable."""
    text = io.run(answer(False, request_to("/"), refusal)).content.decode()
    return text.replace("$", r"\u0024").replace("{{", r"\u007b\u007b")
