"""What `diff` and `apply` do to the stored policy, and to what hangs on it."""

import cProfile
import io
import itertools
import json
import pstats
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from ratelimits.models import AlertChannel, AlertRule, Change, Controls, Limit, Override, Plan, Rule
from tests.support.policy import keyed_client, make_account, make_plan, statuses


def basic(*limits, name="Basic"):
    return f"plans: {{basic: {{name: {name}, limits: [{', '.join(limits)}]}}}}"


def override(account, limit, **fields):
    return Override.objects.create(account=account, limit=limit, reason="Contract", **fields)


def test_diff_shows_changes_and_effects_and_stores_nothing(policy):
    client = keyed_client(make_account(make_plan("2/day")))
    recorded = Change.objects.count()
    assert policy.diff(basic("2/day")) == (0, "The database matches the file.\n")
    status, out = policy.diff(basic())
    assert status == 3
    assert "- limit 2 a day [Basic]" in out
    assert "unlimited" in out and "Acme" in out
    assert Change.objects.count() == recorded
    assert statuses(client, 3) == [200, 200, 429]


def test_apply_is_recorded_once(policy):
    make_plan("2/day")
    Change.objects.all().delete()
    assert "2/day → 9/day" in policy.apply(basic("9/day"), "--author", "ann")
    assert policy.apply(basic("9/day")) == "Nothing to change.\n"
    assert list(Change.objects.values_list("author", "kind")) == [("ann", "limit")]


@pytest.mark.parametrize(
    ("edited", "left"),
    [
        ("5/day", 7),
        ("{rate: 3/day, algorithm: sliding_window}", 3),
        ("{rate: 3/day, max_delay: 0.001}", 3),
        ("3/month", 3),
    ],
)
def test_an_edit_keeps_the_row_its_override_and_what_was_spent(policy, clock, edited, left):
    account = make_account(make_plan("3/day", "900/hour"))
    daily, client = Limit.objects.get(rate="3/day"), keyed_client(account)
    override(account, daily, percent=200)
    assert statuses(client, 3) == [200] * 3
    policy.apply(basic("800/hour", edited, name="Renamed"), "--prune")
    assert Override.objects.get().limit_id == daily.pk
    assert statuses(client, 9).count(200) == left


def test_limits_are_told_apart_by_label_and_may_have_overage(policy):
    small, large = (f"{{rate: 5/day, meter: tokens, label: {x}}}" for x in ("small", "large"))
    policy.apply(basic(small, large))
    ids = dict(Limit.objects.values_list("label", "pk"))
    policy.apply(basic(large.replace("5/day", "6/week, overage: unlimited")))
    assert list(Limit.objects.values_list("pk", "overage")) == [(ids["large"], None)]
    assert "overage: unlimited" in policy.export()


@pytest.mark.parametrize("limits", [(), ("100000/month",)])
def test_an_override_is_neither_lost_nor_given_another_meaning(policy, limits):
    override(make_account(make_plan("500/hour")), Limit.objects.get(), amount=1000)
    assert "Acme has an override" in policy.refusal(basic(*limits), "--prune")
    assert Override.objects.get().limit.rate == "500/hour"


def test_only_prune_deletes_what_has_no_entry(policy):
    others = """
        limits: [9/second]
        endpoints: {/x/: {limits: [1/day]}}
        rules: {Bad: {networks: 203.0.113.7}}
        alert_rules: {Noisy: }
        controls: {ban_minutes: 50}
        plans: {old: {limits: [5/day]}}
    """
    policy.apply(others)
    assert "? plan old" in policy.apply(basic("2/day"))
    assert (Limit.objects.count(), Controls.load().ban_minutes) == (4, 50)
    assert policy.diff(basic("2/day"))[0] == 3
    policy.apply(basic("2/day"), "--prune")
    assert policy.export() == (
        "plans:\n  basic:\n    name: Basic\n    limits:\n      - 2/day\n\ncontrols: {}\n"
    )


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_plan_with_accounts_is_not_pruned(policy, scheduled):
    account, old = make_account(make_plan("2/day")), make_plan(slug="old")
    account.change_plan(old, at=datetime(2099, 1, 1, tzinfo=UTC) if scheduled else None)
    assert '"old" cannot be pruned, because it has accounts: Acme' in policy.refusal(
        basic("9/day"), "--prune"
    )


def test_pruning_keeps_the_overrides_that_followed_an_account(policy):
    account = make_account(make_plan("2/day", slug="old"))
    override(account, Limit.objects.get(), amount=70)
    account.change_plan(make_plan())
    policy.apply(basic("9/day"), "--prune")
    assert keyed_client(account).get("/api/lookup/")["RateLimit-Limit"] == "70"


def test_what_belongs_to_an_account_is_not_exported_or_pruned(policy):
    account = make_account(make_plan("9/day"))
    client = keyed_client(account)
    Limit.objects.create(key=client.key, rate="1/day")
    Rule.objects.create(name="Trusted", action="allow", account=make_account(account.plan, "b"))
    Rule.objects.create(name="Both", account=make_account(account.plan, "c"), networks="192.0.2.1")
    text = policy.export()
    assert "192.0.2.1" in text
    assert not any(word in text for word in ("1/day", "Trusted", "account"))
    assert policy.diff(text, "--prune")[0] == 0
    policy.apply(basic("9/day"), "--prune")
    assert list(Rule.objects.values_list("account__slug", "networks")) == [("c", ""), ("b", "")]
    assert statuses(client, 2) == [200, 429]
    assert "on an account" in policy.refusal("rules: {Trusted: {networks: 192.0.2.1}}")


def test_a_channel_is_named_and_its_secrets_stay_out(policy):
    url = "https://hooks.example.com/s3cret"
    AlertChannel.objects.bulk_create([AlertChannel(name="Ops", kind="slack", url=url)])
    policy.apply("alert_rules: {Noisy: {channels: [Ops]}}")
    assert AlertRule.objects.get().channels.get().url == url
    assert policy.export().startswith("alert_rules:\n  Noisy:\n    channels:\n      - Ops\n\nc")


def test_edits_that_depend_on_each_other_apply_together(policy):
    text = """
        plans: {{{0}: {{default_for: users}}, {1}: }}
        alert_rules: {{{0}: {{kind: outage}}, {1}: }}
        endpoints:
          POST /{0}/: {{name_field: email, limits: [{{rate: 5/hour, per: name}}]}}
          POST /{1}/:
    """
    policy.apply(text.format("a", "b"))
    policy.apply(text.format("b", "a"))
    assert Plan.objects.get(default_for="users").slug == "b"
    assert AlertRule.objects.get(kind="outage").name == "b"
    assert Limit.objects.get().endpoint.match == "/b/"


def test_replay_tries_a_file_and_leaves_the_policy_alone(policy, tmp_path):
    make_plan("9/day")
    log, out = tmp_path / "access.log", io.StringIO()
    log.write_text('192.0.2.1 - - [31/Jan/2024:12:00:00 +0000] "GET /plain/ HTTP/1.1" 200 1\n' * 5)
    options = {"plan": "basic", "policy": policy.file(basic("2/day")), "verbosity": 0}
    call_command("ratelimits_replay", str(log), "--json", stdout=out, **options)
    assert json.loads(out.getvalue())["by_limit"] == {"2/day": 3}
    assert Limit.objects.get().rate == "9/day"


def test_a_name_that_is_nearly_right_is_not_taken_for_a_new_one(policy):
    policy.apply("plans: {pro: {name: Professional}}")

    assert 'Line 2: "Pro" would be a second plan beside "pro"' in policy.refusal("plans:\n  Pro:")
    assert 'Did you mean "pro"?' in policy.refusal("alert_rules: {Chronic: {plans: [Pro]}}")
    assert "? plan pro\n" in policy.diff("controls:")[1]
    assert '"X" would be a second plan beside "x"' in policy.refusal("plans: {x: , X: }")
    assert 'second endpoint beside "/plain/"' in policy.refusal("endpoints: {/plain/: , /plain: }")
    assert policy.diff("plans: {Pro: }", "--prune")[0] == 3


@pytest.mark.parametrize("switch", [{"shadow_all": True}, {"scale_percent": 50}])
def test_a_deploy_leaves_an_incident_switch_as_staff_set_it(policy, switch):
    before = policy.export()
    Controls(**switch).save()
    assert policy.export() == before
    assert policy.diff(before, "--prune")[0] == 0
    for text in ("controls: {ban_minutes: 5}", basic("2/day")):
        assert "An incident switch is on" in policy.apply(text, "--prune")
        assert Controls.objects.filter(**switch).exists()


def test_another_spelling_of_a_rate_is_no_drift(policy):
    make_plan("200/minute", "10k per day")
    text = basic("200/min", "10000/24h") + "\ncontrols: {login_per_name: 5 per 5 minutes}"
    assert policy.diff(text) == (0, "The database matches the file.\n")
    assert "- 200/minute\n      - 10000/day\n" in policy.export()


def test_a_new_row_shows_only_what_the_file_sets(policy):
    text = "alert_rules: {Noisy: {refusals: 7}}\nlimits: [{rate: 5/hour, algorithm: sliding_log}]"
    assert policy.diff(text)[1].split("\n\n")[0].splitlines()[1:] == [
        "  + alert rule Noisy",
        "      name: Noisy",
        "      refusals: 7",
        "  + limit 5 an hour [every plan]",
        "      algorithm: Sliding log",
    ]


def test_a_misspelt_endpoint_is_named(policy):
    out = policy.diff("endpoints: {/plain/: , /plian/: }")[1]
    assert out.count("matches none") == out.count('"/plian/" matches none') == 1


@pytest.mark.parametrize("order", [1, -1])
def test_an_override_goes_to_the_nearest_period_in_any_order(policy, order):
    account = make_account(make_plan("500/hour", "5000/day"))
    override(account, Limit.objects.get(rate="5000/day"), percent=200)
    policy.apply(basic(*["20/minute", "90000/month"][::order]))
    assert Override.objects.get().limit.rate == "90000/month"


BILLED, PLAIN = "{rate: 90/month, overage: 5}", "90/month"
OVERAGE_ON = {
    "the site": f"limits: [{BILLED}]\n{basic(PLAIN)}",
    "the site, alone": f"limits: [{BILLED}]\n{basic()}",
    "a plan": f"limits: [{PLAIN}]\n{basic(BILLED)}",
    "a plan, alone": basic(BILLED),
    "another plan": f"plans: {{old: {{limits: [{BILLED}]}}}}",
}


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(OVERAGE_ON, 2)))
def test_overage_moves_in_one_apply(policy, old, new):
    policy.apply(OVERAGE_ON[old])
    policy.apply(OVERAGE_ON[new], "--prune")
    assert Limit.objects.filter(overage=5).count() == 1
    assert policy.diff(OVERAGE_ON[new], "--prune")[0] == 0


@pytest.mark.parametrize("old", ["the site", "a plan"])
def test_overage_on_both_a_plan_and_the_site_is_refused(policy, old):
    policy.apply(OVERAGE_ON[old])
    refusal = policy.refusal(f"limits: [{BILLED}]\n{basic(BILLED)}", "--prune")
    assert "has overage on the same units" in refusal


LABELLED = "{rate: 9/day, meter: tokens, label: x, overage: 5}"


@pytest.mark.parametrize("text", [f"limits: [{LABELLED}]", basic(LABELLED)])
def test_a_limit_is_checked_against_those_that_stay_for_lack_of_prune(policy, text):
    policy.apply("limits: [{rate: 90/month, meter: tokens}]")
    assert "cannot be billed exactly" in policy.refusal(text)
    policy.apply(text, "--prune")
    assert Limit.objects.get().label == "x"


def test_the_work_of_a_diff_grows_no_faster_than_the_file(policy):
    """Counted in calls of Python functions, which are the same on any machine."""

    def calls(size):
        plans = ", ".join(f"p{n}: {{limits: [9/day]}}" for n in range(size))
        endpoints = ", ".join(f"/e{n}/: {{limits: [9/day]}}" for n in range(size))
        policy.apply(f"endpoints: {{{endpoints}}}")
        with cProfile.Profile() as profile:
            assert policy.diff(f"plans: {{{plans}}}\nendpoints: {{{endpoints}}}")[0] == 3
        return pstats.Stats(profile).total_calls

    calls(1)  # imports and caches
    small, medium, large = map(calls, (5, 20, 35))
    assert large - medium < 1.02 * (medium - small)


def test_diff_has_let_go_of_the_database_when_it_prints(policy):
    """Its output may go to a pager, which reads when its user pleases."""
    depths = set()

    class Pager(io.StringIO):
        def write(self, text):
            depths.add(len(connection.atomic_blocks))

    with pytest.raises(CommandError, match="differs"):
        call_command("ratelimits_policy", "diff", policy.file(basic("2/day")), stdout=Pager())
    assert depths == {len(connection.atomic_blocks)}


@pytest.mark.parametrize(
    "other",
    [
        "{rate: 900/day, per: ip}",
        "{rate: 900/minute, per: key}",
        "{rate: 20/minute, per: ip, shadow: true}",
    ],
)
def test_without_prune_a_new_site_wide_limit_does_not_replace_another(policy, other):
    policy.apply("limits: [{rate: 50/minute, per: ip}]")
    assert "? limit 50 a minute, per address" in policy.apply(f"limits: [{other}]")
    assert Limit.objects.count() == 2
    policy.apply("limits: [{rate: 60/minute, burst: 9, per: ip}]")
    assert Limit.objects.count() == 2
    assert Limit.objects.get(rate="60/minute") == Limit.objects.earliest("pk")
