"""CloudFormation for an API Gateway REST API: usage plans, and the authorizer that picks one."""

import hashlib
import json
import math
import re
from argparse import ArgumentParser
from collections.abc import Iterator
from importlib.resources import files

from django.urls import NoReverseMatch, reverse

from ratelimits.conf import conf
from ratelimits.core.refusals import Refusal
from ratelimits.edge import target
from ratelimits.edge.allowances import Allowance, allowance_of
from ratelimits.edge.ceilings import check_headroom
from ratelimits.edge.description import json_body, key_headers, lasting
from ratelimits.edge.matching.lists import flatten
from ratelimits.edge.places import uncharged
from ratelimits.edge.target import Json
from ratelimits.edge.targets.aws.template import resource, template
from ratelimits.models import tokens
from ratelimits.policy.cache import database
from ratelimits.policy.rules import ALLOW, Rules
from ratelimits.policy.snapshot import Rows, Snapshot

_MOST_PLANS = 150  # their ids must fit the 4 KB of a function's environment
_MOST_PER_SECOND, _MOST_BURST = 10_000, 5_000  # an AWS account's own throttle
_MOST_QUOTA = 2**31 - 1
_API = {"Ref": "RestApiId"}
_STAGES = [{"ApiId": _API, "Stage": {"Ref": "Stage"}}]
_PARAMETERS = {
    "RestApiId": {"Type": "String", "Description": "The REST API in front of Django."},
    "Stage": {"Type": "String", "Description": "Its stage."},
    "Origin": {
        "Type": "String",
        "AllowedPattern": "https://[^/]+",
        "Description": "Where the authorizer reaches Django, such as https://api.example.com.",
    },
}
_NOTES = (
    "Limits on one endpoint, costs, ceilings by address, blocks and bans are left to Django.",
    "Requests with no key, and accounts with an override or an allow rule, are not metered here.",
    "API Gateway also counts requests that Django then refuses. There is room for one retry each.",
    "API Gateway's 429 has no Retry-After.",
)


def add_arguments(parser: ArgumentParser) -> None:
    target.add_name_argument(parser)
    summary = "Times each plan's figures. Default: 2."
    parser.add_argument("--headroom", type=float, default=2, help=summary)


def render(options: target.Options) -> target.Output:
    name, headroom = target.read_name(options), check_headroom(options["headroom"])
    if conf().IDENTIFY:
        raise ValueError("IDENTIFY chooses each request's plan, which API Gateway cannot follow.")
    snapshot = Snapshot(Rows.read(database()))
    plans = {slug: allowance_of(snapshot, plan) for slug, plan in sorted(snapshot.by_slug.items())}
    if len(plans) > _MOST_PLANS:
        raise ValueError(f"The authorizer can tell {_MOST_PLANS} plans apart, not {len(plans)}.")

    resources, notes = {}, list(_NOTES)
    for slug, allowance in plans.items():
        limits = _limits(allowance, headroom)
        resources[_logical_id(slug)] = _usage_plan(f"{name}-{slug}", limits)
        notes += _plan_notes(slug, allowance, limits)
    resources |= _unmetered(name) | _authorizer(name, snapshot, plans) | _refusals()
    return template(
        "aws-api-gateway",
        notes,
        Parameters=_PARAMETERS,
        Resources=resources,
        Outputs={"AuthorizerId": {"Value": {"Ref": "Authorizer"}}},
    )


def _logical_id(slug: str) -> str:
    """A slug may hold characters that an id cannot."""
    return f"Plan{hashlib.sha256(slug.encode()).hexdigest()[:10]}"


def _limits(allowance: Allowance, headroom: float) -> Json:
    """A figure that is too large for AWS is left out, since cutting it down would be stricter."""
    limits: Json = {}
    if throttle := allowance.throttle:
        rate = math.ceil(throttle.per_second * headroom * 1000) / 1000
        burst = math.ceil(throttle.burst * headroom)
        if rate <= _MOST_PER_SECOND and burst <= _MOST_BURST:
            limits["Throttle"] = {"RateLimit": rate, "BurstLimit": burst}
    if (quota := allowance.quota) and quota.amount * headroom <= _MOST_QUOTA:
        limits["Quota"] = {"Limit": math.ceil(quota.amount * headroom), "Period": quota.period}
    return limits


def _plan_notes(slug: str, allowance: Allowance, limits: Json) -> Iterator[str]:
    if allowance.left_out:
        yield f"Of the plan {slug}, these are left to Django: {'; '.join(allowance.left_out)}."
    for kind, wanted in (("Throttle", allowance.throttle), ("Quota", allowance.quota)):
        if wanted and kind not in limits:
            yield f"The {kind.lower()} of the plan {slug} is too large for AWS, and left to Django."


def _usage_plan(name: str, limits: Json) -> Json:
    return resource("ApiGateway::UsagePlan", UsagePlanName=name, ApiStages=_STAGES, **limits)


def _unmetered_value(name: str) -> Json:
    """No secret: once the API takes its keys from the authorizer, no client can present one."""
    return {"Fn::Sub": f"{name.replace('_', '')}unmetered${{RestApiId}}"}


def _unmetered(name: str) -> Json:
    return {
        "UnmeteredPlan": _usage_plan(f"{name} (unmetered)", {}),
        "UnmeteredKey": resource("ApiGateway::ApiKey", Enabled=True, Value=_unmetered_value(name)),
        "UnmeteredPlanKey": resource(
            "ApiGateway::UsagePlanKey",
            UsagePlanId={"Ref": "UnmeteredPlan"},
            KeyId={"Ref": "UnmeteredKey"},
            KeyType="API_KEY",
        ),
    }


def _authorizer(name: str, snapshot: Snapshot, plans: dict[str, Allowance]) -> Json:
    ids = [_logical_id(slug) for slug in plans]
    variables: Json = {plan: {"Ref": plan} for plan in ids}
    variables["UNMETERED"] = _unmetered_value(name)
    variables["LOOKUP_URL"] = {"Fn::Join": ["", [{"Ref": "Origin"}, _lookup_path()]]}
    function = "lambda:path/2015-03-31/functions/${Function.Arn}/invocations"
    return {
        "Role": _role(ids),
        "Function": resource(
            "Lambda::Function",
            Runtime="python3.13",
            Handler="index.handler",
            MemorySize=256,
            Timeout=20,
            Role={"Fn::GetAtt": ["Role", "Arn"]},
            Environment={"Variables": variables},
            Code={"ZipFile": _code(snapshot, plans)},
        ),
        # API Gateway's own cache would answer 401 to a request with no key, so it is off.
        "Authorizer": resource(
            "ApiGateway::Authorizer",
            Name=name,
            RestApiId=_API,
            Type="REQUEST",
            AuthorizerResultTtlInSeconds=0,
            AuthorizerUri=_arn("apigateway", function),
        ),
        "Permission": resource(
            "Lambda::Permission",
            Action="lambda:InvokeFunction",
            FunctionName={"Ref": "Function"},
            Principal="apigateway.amazonaws.com",
            SourceArn=_arn("execute-api", "${AWS::AccountId}:${RestApiId}/authorizers/*"),
        ),
    }


def _role(plan_ids: list[str]) -> Json:
    paths = ["/apikeys", *(f"/usageplans/${{{plan}}}/keys*" for plan in plan_ids)]
    keys = {
        "Effect": "Allow",
        "Action": ["apigateway:GET", "apigateway:POST"],
        "Resource": [_arn("apigateway", f":{path}") for path in paths],
    }
    trust = {
        "Effect": "Allow",
        "Action": "sts:AssumeRole",
        "Principal": {"Service": "lambda.amazonaws.com"},
    }
    logs = "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaBasicExecutionRole"
    return resource(
        "IAM::Role",
        AssumeRolePolicyDocument=_policy(trust),
        ManagedPolicyArns=[{"Fn::Sub": logs}],
        Policies=[{"PolicyName": "StandInKeys", "PolicyDocument": _policy(keys)}],
    )


def _policy(statement: Json) -> Json:
    return {"Version": "2012-10-17", "Statement": [statement]}


def _arn(service: str, rest: str) -> Json:
    return {"Fn::Sub": f"arn:${{AWS::Partition}}:{service}:${{AWS::Region}}:{rest}"}


def _code(snapshot: Snapshot, plans: dict[str, Allowance]) -> str:
    actions = lasting(Rules.read(database()).rows)
    settings = {
        "plans": {
            slug: {"variable": _logical_id(slug), "figures": allowance.figures}
            for slug, allowance in plans.items()
        },
        "key_headers": key_headers(),
        "key_pattern": f"{tokens.OURS.pattern}|{tokens.IMPORTED.pattern}",
        "uncharged": uncharged(snapshot),
        "allowed": [str(network) for network in flatten(actions)[ALLOW]],
    }
    # CloudFormation would take {{ for a reference. In JSON it can only be inside a string.
    text = re.sub(r"\{(?=\{)", r"\\u007b", json.dumps(settings))
    source = files(__package__).joinpath("authorizer.py").read_text()
    return f"{source}\n\nhandler = Authorizer(json.loads({text!r})).handle\n"


def _lookup_path() -> str:
    try:
        return reverse("ratelimits:usage-plan")
    except NoReverseMatch:
        raise ValueError(
            "The authorizer asks Django for each key's plan. Add "
            'path("limits/", include("ratelimits.urls")) to your URLs.'
        ) from None


def _refusals() -> Json:
    messages = {"THROTTLED": "Rate limit exceeded.", "QUOTA_EXCEEDED": "Quota exceeded."}
    return {
        kind.title().replace("_", ""): resource(
            "ApiGateway::GatewayResponse",
            RestApiId=_API,
            ResponseType=kind,
            StatusCode="429",
            ResponseParameters={"gatewayresponse.header.Access-Control-Allow-Origin": "'*'"},
            ResponseTemplates={
                "application/json": json_body(Refusal(429, "rate_limit_exceeded", message))
            },
        )
        for kind, message in messages.items()
    }
