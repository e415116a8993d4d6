"""CloudFormation for an AWS WAF web ACL: rate-based rules, IP sets and our refusals."""

import json
from argparse import ArgumentParser
from typing import Any

from ratelimits.edge import target
from ratelimits.edge.description import Edge
from ratelimits.edge.matching.conditions import (
    NEVER,
    All,
    AnyOf,
    Check,
    Condition,
    Not,
    Test,
    all_of,
    any_of,
    none_of,
)
from ratelimits.edge.matching.lists import batches, no_wider_than
from ratelimits.edge.matching.matcher import Matcher, from_agents
from ratelimits.edge.matching.patterns import glob_as_regex
from ratelimits.edge.target import Json
from ratelimits.edge.targets.aws.template import resource, template
from ratelimits.policy.rules import ALLOW, BLOCK

_WINDOW = 60  # seconds; WAF's shortest
_WAIT = _WINDOW + 30  # WAF may take this much longer to see that a client has slowed down
_LOWEST_LIMIT = 10
_SET_SIZE = 10_000
_LONGEST_REGEX = 200
_LONGEST_BODY = 4096
_MOST_REGEXES = 350  # at up to 13 capacity units each, of the 5,000 that an ACL may use
_NOTES = (
    "WAF counts each IPv6 address rather than its /64, and lets a flood in for up to 30 seconds.",
    "WAF counts refused requests too, so a client stays refused until it slows down.",
)


def add_arguments(parser: ArgumentParser) -> None:
    target.add_edge_arguments(parser)
    target.add_name_argument(parser)
    scopes, summary = ("REGIONAL", "CLOUDFRONT"), "What the ACL is for. Default: REGIONAL."
    parser.add_argument("--scope", type=str.upper, choices=scopes, default=scopes[0], help=summary)


def render(options: target.Options) -> target.Output:
    edge = target.read_edge(options)
    matcher = Matcher(edge, _LONGEST_REGEX, sees_proxies=True)
    resources = Acl(edge, matcher, target.read_name(options), options["scope"]).resources()
    outputs = {"WebAclArn": {"Value": {"Fn::GetAtt": ["WebAcl", "Arn"]}}}
    return template("aws-waf", [*matcher.notes(), *_NOTES], Resources=resources, Outputs=outputs)


class Acl:
    def __init__(self, edge: Edge, matcher: Matcher, name: str, scope: str) -> None:
        self._edge, self._matcher, self._name, self._scope = edge, matcher, name, scope
        self._sets = {action: self._ip_sets(action) for action in (ALLOW, BLOCK)}

    def resources(self) -> Json:
        edge, matcher = self._edge, self._matcher
        not_allowed = none_of(matcher.listed(ALLOW))
        unwanted = any_of(matcher.listed(BLOCK), from_agents(matcher.agents))
        rules, bodies = [], {}
        if (blocked := all_of(matcher.blockable(), not_allowed, unwanted)) != NEVER:
            bodies["blocked"] = _body(edge.blocked_body())
            rules.append(self._rule("blocked", self._statement(blocked), 403))
        for label, (ceiling, counted) in matcher.ceilings().items():
            rate = {
                "AggregateKeyType": "IP",
                "EvaluationWindowSec": _WINDOW,
                "Limit": max(ceiling.most_in(_WINDOW), _LOWEST_LIMIT),
                "ScopeDownStatement": self._statement(all_of(counted, not_allowed)),
            }
            bodies[label] = _body(edge.refusal_body(ceiling, _WAIT))
            rules.append(self._rule(label, {"RateBasedStatement": rate}, 429))
        if (regexes := json.dumps(rules).count('"RegexMatchStatement"')) > _MOST_REGEXES:
            raise ValueError(
                f"The policy's paths and user agents need {regexes:,} patterns, and a web ACL has "
                f"room for {_MOST_REGEXES}."
            )
        acl = resource(
            "WAFv2::WebACL",
            Scope=self._scope,
            DefaultAction={"Allow": {}},
            CustomResponseBodies=bodies,
            Rules=[rule | {"Priority": number} for number, rule in enumerate(rules)],
            VisibilityConfig=_visibility(self._name),
        )
        return self._sets[ALLOW] | self._sets[BLOCK] | {"WebAcl": acl}

    def _ip_sets(self, action: str) -> Json:
        sets = {}
        for version in (4, 6):
            networks = (n for n in self._matcher.lists[action] if n.version == version)
            for number, batch in enumerate(batches(no_wider_than(networks, 1), _SET_SIZE), 1):
                sets[f"{action.title()}V{version}Set{number}"] = resource(
                    "WAFv2::IPSet",
                    Scope=self._scope,
                    IPAddressVersion=f"IPV{version}",
                    Addresses=[str(network) for network in batch],
                )
        return sets

    def _rule(self, label: str, statement: Json, status: int) -> Json:
        headers = {"Cache-Control": "no-store", "Access-Control-Allow-Origin": "*"}
        if status == 429:
            headers |= {"Retry-After": str(_WAIT), "Access-Control-Expose-Headers": "Retry-After"}
        response = {
            "ResponseCode": status,
            "CustomResponseBodyKey": label,
            "ResponseHeaders": [{"Name": name, "Value": value} for name, value in headers.items()],
        }
        return {
            "Name": f"{self._name}-{label}",
            "Statement": statement,
            "Action": {"Block": {"CustomResponse": response}},
            "VisibilityConfig": _visibility(f"{self._name}-{label}"),
        }

    def _statement(self, condition: Condition) -> Json:
        match condition:
            case Not(part):
                return {"NotStatement": {"Statement": self._statement(part)}}
            case All(parts):
                return _group("AndStatement", [self._statement(part) for part in parts])
            case AnyOf(parts):
                return _group("OrStatement", [self._statement(part) for part in parts])
            case Test(Check.LISTED, action):
                arns = ({"Arn": {"Fn::GetAtt": [name, "Arn"]}} for name in self._sets[action])
                return _group("OrStatement", [{"IPSetReferenceStatement": arn} for arn in arns])
        return _test(condition)


def _test(test: Test) -> Json:
    agent: Json = {"SingleHeader": {"Name": "user-agent"}}
    match test:
        case Test(Check.PATH_REGEX, regex):
            return _match("RegexMatch", {"UriPath": {}}, "URL_DECODE", RegexString=regex)
        case Test(Check.PATH_GLOB, glob):
            return _test(Test(Check.PATH_REGEX, glob_as_regex(glob)))
        case Test(Check.AGENT_GLOB, glob):
            return _match("RegexMatch", agent, "LOWERCASE", RegexString=glob_as_regex(glob))
        case Test(Check.AGENT_UP_TO, length):
            return _match("SizeConstraint", agent, ComparisonOperator="LE", Size=int(length))
        case Test(Check.HAS_HEADER, name):
            header = {"SingleHeader": {"Name": name}}
            return _match("SizeConstraint", header, ComparisonOperator="GT", Size=0)
    field: Json = {Check.METHOD: {"Method": {}}}[test.check]
    return _match("ByteMatch", field, PositionalConstraint="EXACTLY", SearchString=test.value)


def _match(kind: str, field: Json, transformation: str = "NONE", **terms: Any) -> Json:
    steps = [{"Priority": 0, "Type": transformation}]
    return {f"{kind}Statement": {"FieldToMatch": field, "TextTransformations": steps, **terms}}


def _group(kind: str, statements: list[Json]) -> Json:
    return statements[0] if len(statements) == 1 else {kind: {"Statements": statements}}


def _body(text: str) -> Json:
    if len(text.encode()) > _LONGEST_BODY:
        raise ValueError(f"REFUSAL_BODY is over the {_LONGEST_BODY:,} bytes that WAF takes.")
    return {"ContentType": "APPLICATION_JSON", "Content": text}


def _visibility(name: str) -> Json:
    # A sampled request would keep its headers, and so the API key.
    return {"MetricName": name, "CloudWatchMetricsEnabled": True, "SampledRequestsEnabled": False}
