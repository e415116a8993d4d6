"""A policy travels from staging to production with dumpdata and loaddata."""

import pytest
from django.core.management import call_command

from ratelimits.models import Account, Change, Controls, Endpoint, Limit, Plan, Rule
from tests.support.policy import keyed_client, make_account, make_plan, statuses

POLICY = [f"ratelimits.{name}" for name in ("plan", "limit", "endpoint", "rule", "controls")]


def stage():
    pro = make_plan("2/minute", {"rate": "9/minute", "shadow": True}, "1m/month", slug="pro")
    for method in ("", "POST"):
        report = Endpoint.objects.create(match="report", method=method, cost=2, scopes="a")
        Limit.objects.create(endpoint=report, rate="3 concurrent")
        Limit.objects.create(endpoint=report, plan=pro, rate="5/minute")
    Limit.objects.create(rate="100/second", per="everyone")
    Rule.objects.create(name="Partner", networks="192.0.2.0/24", account=make_account(pro, "p"))
    Controls.objects.create(ban_minutes=7)


def wipe():
    for model in (Rule, Account, Limit, Endpoint, Plan, Controls):
        model.objects.all().delete()


def policy():
    limits = sorted((limit.place, str(limit)) for limit in Limit.objects.all())
    endpoints = list(Endpoint.objects.values_list("match", "method", "cost", "scopes"))
    rules = list(Rule.objects.values_list("name", "networks", "account__slug"))
    return limits, endpoints, rules, Controls.load().ban_minutes


def dump(path):
    natural = ("--natural-foreign", "--natural-primary")
    call_command("dumpdata", *POLICY, *natural, format=path.suffix[1:], output=path, verbosity=0)
    return path


@pytest.mark.parametrize("suffix", ["json", "xml"])
def test_a_policy_loads_among_other_ids_and_again_after_an_edit(db, tmp_path, suffix):
    stage()
    first, staged = dump(tmp_path / f"first.{suffix}"), policy()
    staged_ids = {
        model: list(model.objects.values_list("pk", flat=True)) for model in (Plan, Limit)
    }
    Limit.objects.filter(rate="2/minute").update(rate="3 per min")
    second, edited = dump(tmp_path / f"second.{suffix}"), policy()
    wipe()
    local = make_plan(slug="local", pk=staged_ids[Plan][0])
    own = Limit.objects.create(plan=local, rate="7/day", pk=staged_ids[Limit][0])
    make_account(local, "p")

    call_command("loaddata", first, verbosity=0)

    assert policy() == ([("Local", "7 a day"), *staged[0]], *staged[1:])
    client = keyed_client(make_account(Plan.objects.get(slug="pro")))
    assert statuses(client, 3) == [200, 200, 429]
    ids = list(Limit.objects.values_list("pk", flat=True))

    call_command("loaddata", second, verbosity=0)

    assert policy() == ([("Local", str(own)), *edited[0]], *edited[1:])
    assert list(Limit.objects.values_list("pk", flat=True)) == ids
    assert statuses(client, 2) == [200, 429]


def test_the_starter_plans_load_twice(db):
    for _ in range(2):
        call_command("loaddata", "ratelimits_starter", verbosity=0)

    assert (Plan.objects.count(), Limit.objects.count()) == (5, 15)


def test_a_whole_backup_restores_with_its_record_of_changes(transactional_db, tmp_path):
    stage()
    client = keyed_client(make_account(Plan.objects.get()))
    recorded, backup = set(Change.objects.values_list("pk", "summary")), tmp_path / "all.json"
    call_command("dumpdata", "ratelimits", output=backup, verbosity=0)
    call_command("flush", interactive=False, verbosity=0)

    call_command("loaddata", backup, verbosity=0)

    assert recorded < set(Change.objects.values_list("pk", "summary"))
    assert Change.objects.count() == 2 * len(recorded)
    assert statuses(client, 1) == [200]
