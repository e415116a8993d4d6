"""Cloudflare's rulesets and lists, as the JSON that its API takes."""

import json
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import NamedTuple

from ratelimits.edge import target
from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge
from ratelimits.edge.matching.conditions import (
    ALWAYS,
    NEVER,
    Check,
    Condition,
    Syntax,
    Test,
    all_of,
    any_of,
    none_of,
)
from ratelimits.edge.matching.lists import batches, no_wider_than
from ratelimits.edge.matching.matcher import PREFLIGHT, Matcher, from_agents, to_hosts
from ratelimits.edge.places import Bucket
from ratelimits.edge.target import Json
from ratelimits.models.base import Network
from ratelimits.policy.rules import ALLOW, BLOCK


class ZonePlan(NamedTuple):
    rate_rules: int
    period: int  # seconds
    custom_rules: int
    lists: int
    list_items: int  # in all lists together
    own_bodies: bool
    rich_expressions: bool  # regular expressions, and the method in a rate limiting rule


ZONE_PLANS = {
    "free": ZonePlan(1, 10, 5, 1, 10_000, False, False),
    "pro": ZonePlan(2, 60, 20, 10, 10_000, True, False),
    "business": ZonePlan(5, 60, 100, 10, 10_000, True, True),
    "enterprise": ZonePlan(5, 60, 1000, 10, 500_000, True, True),
}
_LONGEST_EXPRESSION = 4096
_LONGEST_REGEX = 200  # a longer one becomes a glob, to leave room in its expression
_LONGEST_BODY = {403: 2000, 429: 30_000}
_AGENTS_PER_RULE = 40


class Limit(NamedTuple):
    name: str
    ceiling: Ceiling
    expression: Condition  # what its rule can say
    counted: Condition  # what it should count


def add_arguments(parser: ArgumentParser) -> None:
    target.add_edge_arguments(parser)
    target.add_name_argument(parser)
    target.add_host_argument(parser)
    summary = "The zone's Cloudflare plan. Default: free."
    parser.add_argument(
        "--zone-plan", type=str.lower, choices=ZONE_PLANS, default="free", help=summary
    )


def render(options: target.Options) -> target.Output:
    zone = Zone(target.read_edge(options), options["zone_plan"], target.read_name(options))
    hosts = target.read_hosts(options)
    rulesets = {
        "http_request_firewall_custom": {"rules": zone.custom_rules(to_hosts(hosts))},
        "http_ratelimit": {"rules": zone.rate_rules()},
    }
    notes = list(zone.notes())
    if not hosts:
        notes.append("The rules cover every host in the zone. Name Django's with --host.")
    return target.Output(json.dumps({"lists": zone.lists, "rulesets": rulesets}, indent=2), notes)


class Zone:
    def __init__(self, edge: Edge, plan_name: str, name: str) -> None:
        self._edge, self._name = edge, name
        self._plan_name, self._plan = plan_name, ZONE_PLANS[plan_name]
        longest_regex = _LONGEST_REGEX if self._plan.rich_expressions else 0
        self._matcher = Matcher(edge, longest_regex, sees_proxies=True)
        self._syntax = Syntax(self._test, "and", "or", "not ", 'http.request.uri.path contains "/"')
        self._limits = [limit for limit in self._choose_limits() if limit.counted != NEVER]
        self.lists: list[Json] = []
        self._memberships: dict[str, str] = {}
        for action, networks in sorted(self._matcher.lists.items(), key=lambda x: -len(x[1])):
            self._memberships[action] = self._list(action, networks)
        items = sum(len(each["items"]) for each in self.lists)
        self._require(items, self._plan.list_items, "networks in lists")

    def _list(self, action: str, networks: list[Network]) -> str:
        """Put in a list what one can hold, and return the expression for all of the networks."""
        items: list[Network] = []
        inline: list[Network] = []
        for network in networks:
            widest, narrowest = (8, 32) if network.version == 4 else (12, 64)
            fits = widest <= network.prefixlen <= narrowest and len(self.lists) < self._plan.lists
            (items if fits else inline).append(network)
        tests = []
        if items:
            name = f"{self._name}_{action}"
            addresses = [{"ip": str(n).removesuffix("/32" * (n.version == 4))} for n in items]
            self.lists.append({"list": {"name": name, "kind": "ip"}, "items": addresses})
            tests.append(f"ip.src in ${name}")
        if inline:
            tests.append(f"ip.src in {{{' '.join(map(str, no_wider_than(inline, 1)))}}}")
        return f"({' or '.join(tests)})"

    def _choose_limits(self) -> Iterator[Limit]:
        edge, matcher = self._edge, self._matcher
        site, login = matcher.placed(Bucket.SITE), matcher.placed(Bucket.LOGIN)
        if self._plan.rate_rules == 1:
            both = Ceiling(*map(sum, zip(edge.ceiling, edge.login_ceiling, strict=True)))
            yield Limit("site", both, ALWAYS, matcher.placed(Bucket.SITE, Bucket.LOGIN))
        elif not self._plan.rich_expressions:
            paths = matcher.paths_of(Bucket.LOGIN)
            yield Limit("site", edge.ceiling, none_of(paths), site)
            yield Limit("login", edge.login_ceiling, paths, login)
        else:
            for bucket, ceiling in matcher.buckets.items():
                yield Limit(bucket, ceiling, matcher.placed(bucket), matcher.placed(bucket))

    def custom_rules(self, hosts: Condition) -> list[Json]:
        matcher = self._matcher
        blockable = all_of(hosts, matcher.blockable(), none_of(matcher.listed(ALLOW)))
        blocks = {"networks": matcher.listed(BLOCK)}
        for number, agents in enumerate(batches(matcher.agents, _AGENTS_PER_RULE), 1):
            blocks[f"agents_{number}"] = from_agents(agents)
        response = self._response(403, self._edge.blocked_body())
        rules = [
            self._rule(label, "block", blocked) | response
            for label, condition in blocks.items()
            if (blocked := all_of(blockable, condition)) != NEVER
        ]
        # What a rate limiting rule would match and should not count must skip the phase.
        strays = (
            all_of(limit.expression, none_of(limit.counted))
            for limit in self._limits
            if limit.counted != limit.expression
        )
        uncounted = any_of(none_of(hosts), matcher.listed(ALLOW), PREFLIGHT, *strays)
        skip = self._rule("uncounted", "skip", uncounted)
        skip |= {"action_parameters": {"phases": ["http_ratelimit"]}, "logging": {"enabled": False}}
        self._require(len(rules) + 1, self._plan.custom_rules, "custom rules")
        return [*rules, skip]

    def rate_rules(self) -> list[Json]:
        period = self._plan.period
        return [
            self._rule(limit.name, "block", limit.expression)
            | self._response(429, self._edge.refusal_body(limit.ceiling, period))
            | {
                "ratelimit": {
                    "characteristics": ["cf.colo.id", "ip.src"],
                    "period": period,
                    "requests_per_period": limit.ceiling.most_in(period),
                    "mitigation_timeout": period,
                }
            }
            for limit in self._limits
        ]

    def _rule(self, label: str, action: str, condition: Condition) -> Json:
        name, expression = f"{self._name}_{label}", self._syntax.write(condition)
        self._require(len(expression), _LONGEST_EXPRESSION, f"characters in the rule {name}")
        return {"ref": name, "description": name, "action": action, "expression": expression}

    def _response(self, status: int, body: str) -> Json:
        if not self._plan.own_bodies:
            return {}
        self._require(len(body.encode()), _LONGEST_BODY[status], f"bytes in the {status}'s body")
        response = {"status_code": status, "content_type": "application/json", "content": body}
        return {"action_parameters": {"response": response}}

    def _test(self, test: Test) -> str:
        value, glob = test.value, json.dumps(test.value.replace("\\", "\\\\"))
        return {
            Check.PATH_REGEX: f'http.request.uri.path matches r"{value}"',
            Check.PATH_GLOB: f"http.request.uri.path strict wildcard {glob}",
            Check.METHOD: f'http.request.method eq "{value}"',
            Check.HOST: f'http.host eq "{value}"',
            Check.HAS_HEADER: f'any(http.request.headers["{value}"][*] ne "")',
            Check.AGENT_GLOB: f"http.user_agent wildcard {glob}",
            Check.AGENT_UP_TO: f"len(http.user_agent) le {value}",
            Check.LISTED: self._memberships.get(value, ""),
        }[test.check]

    def _require(self, needed: int, most: int, what: str) -> None:
        if needed > most:
            raise ValueError(
                f"The policy needs {needed:,} {what}, and Cloudflare's {self._plan_name} plan "
                f"takes {most:,}."
            )

    def notes(self) -> Iterator[str]:
        yield from self._matcher.notes()
        yield "Cloudflare counts in each data centre, and CORS preflights have no ceiling."
        yield f"A client that passes a ceiling is refused for the next {self._plan.period} seconds."
        if self._plan.rate_rules == 1:
            yield "The zone has one rate limiting rule, so logins share the general ceiling."
        elif not self._plan.rich_expressions:
            yield "On a login path, only the logins have a ceiling."
        if not self._plan.rich_expressions:
            yield "The zone has no rule left for the admin, which has no ceiling."
        if not self._plan.own_bodies:
            yield "Refusals have Cloudflare's own body."
