"""A policy comes through a file whole."""

import random
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import yaml
from django.db import models

from ratelimits.models import AlertChannel, AlertRule, Controls, Endpoint, Limit, Plan, Rule
from ratelimits.models.base import Checked, ScopesField
from ratelimits.policy.audit import watched
from ratelimits.policy_file import syntax, values
from ratelimits.policy_file.layout import SECTIONS, fields_of
from tests.support.docs import example
from tests.support.site import Site

IN_THE_FILE = [Limit, Controls, *(section.model for section in SECTIONS)]
TRAPS = [
    "no",
    "1:30",
    "null",
    "~",
    "*x",
    "a: b",
    "a #b",
    "- c",
    "010",
    "1e3",
    "é“”😀",
    "'",
    "<<",
    "!",
]


def test_each_model_is_in_the_file_or_belongs_to_a_customer():
    others = [m for m in watched() if issubclass(m, Checked) and m not in IN_THE_FILE]
    assert [m for m in others if not hasattr(m, "account")] == [
        m for m in others if m.__name__ in ("Account", "AlertChannel")
    ]


def sample(field):
    """A value other than the default, by the field's type alone."""
    if field.choices:
        return field.choices[-1][0]
    if isinstance(field, models.BooleanField):
        return not field.default
    kinds = {
        ScopesField: ["a"],
        models.CharField | models.TextField: "no",
        models.IntegerField: 7,
        models.FloatField: 1.5,
        models.DateTimeField: datetime(2040, 1, 1, tzinfo=UTC),
    }
    return next(value for kind, value in kinds.items() if isinstance(field, kind))


@pytest.mark.parametrize("model", IN_THE_FILE)
def test_each_field_comes_through_a_file(model, tmp_path):
    for name, field in fields_of(model).items():
        assert name not in getattr(model, "secret_fields", ())
        for value in [] if field.is_relation else [sample(field), *[None] * field.null]:
            path = tmp_path / "field.yaml"
            path.write_text(syntax.dump({name: values.written(field, model(**{name: value}))}))
            with path.open("rb") as stream:
                read = values.read(field, syntax.load(stream).value[name])
            assert (read.split() if isinstance(value, list) else read) == value, name


def invent(pick):
    def some(items):
        return pick.sample(items, pick.randint(0, min(len(items), 3)))

    def text():
        return pick.choice(["\n", "\r\n", "\n\t", " ", "\n\n  "]).join(some(TRAPS))

    matches = some(["/a/*", "*-list", "api:report", "no", "/b c/", "~"])
    endpoints = [
        Endpoint.objects.create(
            match=match,
            method=pick.choice(["", "POST"]),
            cost=pick.choice([None, 0, 10**12]),
            scopes=some(["a:b", "no", "1:30"]),
            meters=some(["tokens", "on"]),
            priority=pick.choice([None, 0, 3]),
        )
        for match in matches
    ]
    plans = [
        Plan.objects.create(slug=slug, name=pick.choice(TRAPS), description=text())
        for slug in some(["no", "010", "null", "pro", "-"])
    ]
    for plan in [None, *plans]:
        for endpoint in some([None, *endpoints]):
            for rate in some(["5/15m", "10k per day", "1,000/month", "0/second"]):
                Limit.objects.create(
                    plan=plan,
                    endpoint=endpoint,
                    rate=rate,
                    burst=pick.choice([None, 9]),
                    per=pick.choice(["account", "ip", "everyone"]),
                    shadow=pick.random() < 0.3,
                    max_delay=pick.choice([0, 0.00001, 2]),
                )
    for name in some(TRAPS):
        ends = pick.choice([None, datetime(2040, 1, 1, 1, 1, 1, 1, tzinfo=UTC)])
        networks = "192.0.2.0/24 # no\r\n\r\n2001:db8::/32 "
        Rule.objects.create(name=name, networks=networks, expires_at=ends, reason=name)
    for name in some(TRAPS):
        rule = AlertRule.objects.create(name=name, emails=some(["a@example.com", "b@example.com"]))
        rule.plans.set(some(plans))
        rule.channels.set(some(list(AlertChannel.objects.all())))
    controls = Controls.load()
    controls.login_per_name = pick.choice(["", "3/h"])
    controls.email_customers = pick.random() < 0.5
    controls.save()


def test_export_apply_and_export_give_the_same_file(policy):
    AlertChannel.objects.create(name="off", kind="email", recipients="ops@example.com")
    previous = policy.export()
    for seed in range(8):
        policy.apply("controls:", "--prune")
        invent(random.Random(seed))
        text = policy.export()
        assert policy.diff(text)[0] == 0, text
        policy.apply(previous, "--prune")
        assert policy.export() == previous
        policy.apply(text, "--prune")
        assert policy.export() == text
        previous = text


DECIDE = """
from django.test import Client
from django.test.utils import setup_test_environment
setup_test_environment()
account = Account.objects.create(slug="acme", name="Acme", plan=Plan.objects.get(slug="pro"))
key = {"X-API-Key": APIKey.objects.issue(account=account, name="k")[1]}
for client in (Client(), Client(headers=key), Client(REMOTE_ADDR="203.0.113.7")):
    paths = ["/api/report/"] * 2 + ["/api/lookup/"] * 3
    print(*(client.get(path).status_code for path in paths))
"""
STAGING = """
from django.core.management import call_command
report = Endpoint.objects.create(match="/api/report/", cost=3)
open_plan = Plan.objects.create(slug="open", name="Open", default_for="anonymous")
pro = Plan.objects.create(slug="pro", name="Pro")
Limit.objects.create(plan=open_plan, rate="4/month")
Limit.objects.create(plan=pro, rate="1/month", meter="requests", endpoint=report)
Rule.objects.create(name="Bad", networks="203.0.113.0/24")
call_command("ratelimits_policy", "export", stdout=open({!r}, "w"))
"""


def test_the_ci_recipe_gives_another_database_the_same_decisions(tmp_path):
    for name in ("staging", "production"):
        (tmp_path / name).mkdir()
    staging, production = Site(tmp_path / "staging"), Site(tmp_path / "production")
    file = tmp_path / "policy.yaml"
    decided = staging.shell(STAGING.format(str(file)) + DECIDE)
    assert decided.splitlines() == [
        "200 429 200 429 429",
        "200 429 200 200 200",
        "403 " * 4 + "403",
    ]
    production.manage("loaddata", "ratelimits_starter")
    steps = yaml.safe_load(example("policy", "In CI", "yaml"))["jobs"]["policy"]["steps"]

    def on(event):
        command = next(step["run"] for step in steps if event in step.get("if", ""))
        command = command.replace("python manage.py", f"{sys.executable} -m django")
        env = production.env | {"GITHUB_ACTOR": "ann", "PYTHONIOENCODING": "cp1252"}
        options = {"cwd": tmp_path, "env": env, "encoding": "utf-8"}
        return subprocess.run(["sh", "-ec", command], capture_output=True, **options)

    reviewed = on("pull_request")
    assert (reviewed.returncode, "+ plan Open" in reviewed.stdout) == (0, True)
    assert "public: yes → no" in reviewed.stdout
    assert on("push").returncode == 0
    assert production.shell(DECIDE) == decided
    file.write_text("plans: {pro: {limits: [lots]}}")
    assert on("pull_request").returncode == 1
