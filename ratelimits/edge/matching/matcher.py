"""Which requests a target counts and which it blocks.

Where a target cannot match a path exactly, the doubt goes to the client: a ceiling or a block
covers less than in Django, and an exemption covers more.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge
from ratelimits.edge.matching import patterns
from ratelimits.edge.matching.conditions import (
    ALWAYS,
    NEVER,
    Check,
    Condition,
    Test,
    all_of,
    any_of,
    none_of,
)
from ratelimits.edge.matching.lists import flatten
from ratelimits.edge.places import Bucket, Place, Treatment
from ratelimits.policy.rules import AGENT_LENGTH, ALLOW, BLOCK

PREFLIGHT = all_of(
    Test(Check.METHOD, "OPTIONS"), Test(Check.HAS_HEADER, "access-control-request-method")
)
_ANY_PATH = ("", "/")
_LONGEST_AGENT = 200  # as a regular expression


class Matcher:
    def __init__(self, edge: Edge, longest_regex: float, sees_proxies: bool = False) -> None:
        """`longest_regex` is 0 for a target with globs alone.

        `sees_proxies` is for one that takes whoever connects for the client.
        """
        self._edge, self._longest_regex = edge, longest_regex
        last = next(
            n for n, p in enumerate(edge.places) if p.pattern in _ANY_PATH and not p.methods
        )
        self._places = edge.places[: last + 1]
        self._globs = {place: patterns.globs(place.pattern) for place in self._places}
        self._sees_proxies = sees_proxies
        self.buckets = dict.fromkeys((Bucket.SITE, Bucket.ADMIN), edge.ceiling)
        self.buckets |= dict.fromkeys((Bucket.LOGIN, Bucket.ADMIN_LOGIN), edge.login_ceiling)
        proxies = edge.proxies if sees_proxies else ()  # a trusted one stands for many clients
        self.lists = flatten(edge.lasting | dict.fromkeys(proxies, ALLOW))
        self._lasting_agents = sorted(a for a, until in edge.agents.items() if until == math.inf)
        self.agents = list(filter(_can_match_agent, self._lasting_agents))

    def ceilings(self) -> dict[str, tuple[Ceiling, Condition]]:
        """By name. No request meets two of the conditions."""
        return {
            bucket.value: (ceiling, all_of(placed, none_of(PREFLIGHT)))
            for bucket, ceiling in self.buckets.items()
            if (placed := self.placed(bucket)) != NEVER
        } | {"preflight": (self._edge.ceiling, PREFLIGHT)}

    def placed(self, *buckets: Bucket) -> Condition:
        """The requests in these buckets by their path and method, preflights included."""
        return self._where(lambda treatment: treatment.bucket in buckets)

    def blockable(self) -> Condition:
        """The requests to which blocks apply."""
        edge = self._edge
        spared = edge.credentials if edge.blocks_spare_credentials else ()
        anonymous = none_of(*(Test(Check.HAS_HEADER, header) for header in spared))
        return all_of(self._where(lambda treatment: treatment.ruled), none_of(PREFLIGHT), anonymous)

    def has_blocks(self, ceiling_name: str) -> bool:
        treatments = (place.treatment for place in self._places)
        return any(ruled and bucket == ceiling_name for bucket, ruled in treatments)

    def listed(self, action: str) -> Condition:
        return Test(Check.LISTED, action) if self.lists[action] else NEVER

    def paths_of(self, bucket: Bucket) -> Condition:
        """Every path that may be in the bucket, by any method."""
        places = (place for place in self._places if place.treatment.bucket is bucket)
        return any_of(*(self._path(place, wide=True) for place in places))

    def _where(self, wanted: Callable[[Treatment], bool]) -> Condition:
        """The first place that matches decides, so each gives way to the others before it."""
        others = {n: place for n, place in enumerate(self._places) if not wanted(place.treatment)}
        last = len(self._places) - 1
        found = []
        for position, place in enumerate(self._places):
            if position in others:
                continue
            rivals = [n for n, other in others.items() if self._may_overlap(place, other)]
            falls_to_last = last not in others and all(n < position for n in rivals)
            if position == last or not falls_to_last:
                ahead = (self._request(others[n], wide=True) for n in rivals if n < position)
                found.append(all_of(self._request(place, wide=False), none_of(*ahead)))
        return any_of(*found)

    def _may_overlap(self, first: Place, second: Place) -> bool:
        return patterns.may_overlap(self._globs[first], self._globs[second])

    def _request(self, place: Place, wide: bool) -> Condition:
        names = [*place.methods, *["HEAD"] * ("GET" in place.methods)]
        methods = any_of(*(Test(Check.METHOD, name) for name in names)) if names else ALWAYS
        return all_of(methods, self._path(place, wide))

    def _path(self, place: Place, wide: bool) -> Condition:
        if place.pattern in _ANY_PATH:
            return ALWAYS
        if self._takes_regex(place):
            return Test(Check.PATH_REGEX, f"^{place.pattern}")
        globs = self._globs[place]
        return any_of(*(Test(Check.PATH_GLOB, g) for g in (globs.wide if wide else globs.narrow)))

    def _takes_regex(self, place: Place) -> bool:
        return len(place.pattern) < self._longest_regex and patterns.is_portable(place.pattern)

    def notes(self) -> Iterator[str]:
        """The edge's own, and what no such target can express."""
        edge = self._edge
        yield from edge.notes
        yield "Plans, keys, costs and the rules on accounts are left to Django."
        for place, globs in self._globs.items():
            if not (globs.exact or self._takes_regex(place)):
                yield (
                    f"The path {place.pattern[:100]!r} cannot be matched exactly, so requests for "
                    f"{globs.wide[0]} may be left to Django."
                )
        ending = [ruling.action for ruling in edge.networks.values() if ruling.until < math.inf]
        timed = {
            "Bans": len(edge.bans),
            "Blocked networks with an end": ending.count(BLOCK),
            "Blocked user agents with an end": len(edge.agents) - len(self._lasting_agents),
        }
        for what, count in timed.items():
            if count:
                yield f"{what} ({count:,}) are left to Django, since they would not end here."
        if count := ending.count(ALLOW):
            yield f"Allowed networks with an end ({count:,}) stay allowed until you deploy again."
        for agent in self._lasting_agents:
            if not _can_match_agent(agent):
                yield f"The user agent {agent[:100]!r} is left to Django: too long, or not ASCII."
        if self._sees_proxies and edge.proxies:
            yield "Requests from the networks of trusted proxies are left to Django."
        if self._sees_proxies and edge.proxy_is_peer:
            yield "Whoever connects counts as the client. Name a proxy in front with --proxies."


def from_agents(agents: Iterable[str]) -> Condition:
    """Django reads only the start of a user agent, so longer ones are left to it."""
    tests = (Test(Check.AGENT_GLOB, _anywhere(agent)) for agent in agents)
    return all_of(any_of(*tests), Test(Check.AGENT_UP_TO, str(AGENT_LENGTH)))


def to_hosts(hosts: Sequence[str]) -> Condition:
    return any_of(*(Test(Check.HOST, host) for host in hosts)) if hosts else ALWAYS


def _anywhere(agent: str) -> str:
    return "*".join(["", *filter(None, agent.split("*")), ""])


def _can_match_agent(agent: str) -> bool:
    plain = agent.isascii() and agent.isprintable()
    return plain and len(patterns.glob_as_regex(_anywhere(agent))) <= _LONGEST_AGENT
