"""A policy travels from staging to production with dumpdata and loaddata."""

import json

import pytest
from django.core.management import CommandError, call_command

from ratelimits.models import Account, APIKey, Change, Controls, Endpoint, Limit, Plan, Rule
from ratelimits.policy import live
from ratelimits.testing import reload_policy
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


def test_a_cap_never_lands_on_another_sites_key(db, tmp_path):
    account = make_account(make_plan("9/minute"))
    staged, _ = APIKey.objects.issue(account=account, name="staging")
    Limit.objects.create(key=staged, rate="1/day")
    policy_file, key_id = dump(tmp_path / "policy.json"), staged.pk
    call_command("loaddata", policy_file, verbosity=0)  # at home, where it changes nothing
    staged.delete()
    APIKey.objects.issue(account=account, name="a customer's", pk=key_id)

    with pytest.raises(CommandError, match=f'cap of "1/day" on key {key_id}'):
        call_command("loaddata", policy_file, verbosity=0)

    assert not Limit.objects.filter(key=key_id).exists()


@pytest.mark.parametrize("options", [(), ("--natural-foreign", "--natural-primary")])
def test_a_backup_brings_a_deleted_cap_back(db, tmp_path, options):
    key, _ = APIKey.objects.issue(account=make_account(make_plan("9/minute")), name="ci")
    cap, backup = Limit.objects.create(key=key, rate="1/day"), tmp_path / "all.json"
    call_command("dumpdata", "ratelimits", *options, output=backup, verbosity=0)
    cap.delete()

    call_command("loaddata", backup, verbosity=0)

    assert Limit.objects.get(key=key).rate == "1/day"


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


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        ("limit", {"plan": ["new"], "rate": "100 pre day"}, "100 pre day.*not a usable rate"),
        ("limit", {"plan": ["new"], "rate": "5/day", "meter": "request"}, "Did you mean"),
        ("limit", {"plan": ["new"], "rate": "5/day", "per": "acount"}, "acount"),
        ("endpoint", {"match": "https://example.com/x/"}, "no host"),
        ("rule", {"name": "Bad", "networks": "192.0.2.300"}, "Line 1"),
        ("account", {"slug": "a", "name": "A", "plan": ["new"], "time_zone": "Mars"}, "time zone"),
    ],
)
def test_a_row_that_cannot_work_is_refused_and_nothing_loads(db, tmp_path, model, fields, cause):
    rows = [("plan", {"slug": "new", "name": "New"}), (model, fields)]
    path = tmp_path / "policy.json"
    path.write_text(json.dumps([{"model": f"ratelimits.{m}", "fields": f} for m, f in rows]))

    with pytest.raises(CommandError, match=cause):
        call_command("loaddata", path, verbosity=0)

    assert not Plan.objects.exists()


def test_a_limit_that_the_file_no_longer_has_is_named(transactional_db, tmp_path, caplog):
    plan = make_plan("2/minute")
    path = dump(tmp_path / "policy.json")
    Limit.objects.create(plan=plan, rate="7/day")

    call_command("loaddata", path, verbosity=0)

    assert [m.split(" is ")[0] for m in caplog.messages] == ['The limit "7 a day" [Basic]']


def test_rows_written_past_save_are_named(db):
    stage()
    assert live.policy().broken_rows() == []
    Limit.objects.filter(rate="2/minute").update(rate="two")
    Limit.objects.filter(rate="1m/month").update(meter="request")
    Rule.objects.update(networks="office")
    Controls.objects.update(login_per_name="few")
    reload_policy()

    named = [sentence.split('"')[1] for sentence in live.policy().broken_rows()]

    assert named == ["two", "1,000,000 request a month", "Site-wide controls", "Partner"]
