"""Files as people write and save them."""

import pytest

from ratelimits.models import Endpoint, Limit, Plan
from tests.support.docs import example

CLEAN = example("policy", "The file", "yaml")
LIMIT = "plans:\n  pro:\n    limits:\n      - 5/day\n      - rate: 9/hour\n        "


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("name: ", "name:\xa0").replace("\n  ", "\n\xa0 "),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# Pricing\n---\n{CLEAN.rstrip()}",
        CLEAN.replace("true", "Yes").replace("high", "High").replace("default_for", "Default for"),
        CLEAN.replace("POST", "post").replace("cost: 10", 'cost: "010"'),
    ],
    ids=range(9),
)
def test_a_file_however_saved_gives_the_manuals_example(policy, saved):
    policy.apply(saved)
    assert policy.export() == CLEAN


def test_yaml_guesses_no_types(policy):
    policy.apply("""
        plans:
          no: {name: 1:30, description: 2030-01-01}
          010: {name: 1.10}
        endpoints:
          "*-list":
            cost: 1,000
    """)
    assert dict(Plan.objects.values_list("slug", "name")) == {"no": "1:30", "010": "1.10"}
    assert Endpoint.objects.get(match="*-list").cost == 1000


def test_an_empty_section_may_be_written_either_way(policy):
    policy.apply("{plans: {a: {limits: {}}}, endpoints: [], limits: []}")
    assert policy.export() == "plans:\n  a:\n    name: a\n\ncontrols: {}\n"


def test_anchors_and_merges(policy):
    policy.apply("plans: {a: &a {name: A, limits: [5/day]}, b: {<<: *a, name: B}}")
    assert [str(limit.plan) for limit in Limit.objects.all()] == ["A", "B"]


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        ("plans:\n  pro:\n    limits:\n      - 5/fortnight", 4, '"100/minute"'),
        (LIMIT + "brust: 5", 6, 'Did you mean "burst"?'),
        (LIMIT + "burst: 1:30", 6, '"burst: 10"'),
        (LIMIT + "burst: 1.000", 6, '"burst: 10"'),
        (LIMIT + "overage:", 6, '"overage: unlimited"'),
        (LIMIT + "per: team", 6, '"per: account"'),
        (LIMIT + "shadow: maybe", 6, '"shadow: true"'),
        (LIMIT + "meter: [a, b]", 6, '"meter: tokens"'),
        (LIMIT + "max_delay: 99", 6, "less than or equal to 30"),
        (LIMIT + "endpoint: /missing/", 6, "Add it under endpoints"),
        (LIMIT + "per: name", 6, "account name field"),
        (LIMIT + "rate: 8/hour", 6, "already on line 5"),
        (LIMIT + "\n      - 6/day", 7, "already counts the same thing"),
        ("plans:\n  pro:\n  free:\n  pro:", 4, "already on line 2"),
        ("plans:\n  a: {default_for: users}\n  b: {default_for: users}", 3, "line 2"),
        ("plans:\n  Pro plan:", 2, "pro: {name: Pro"),
        ("plans:\n  - pro", 2, "pro: {name: Pro"),
        ("plan:\n  pro:", 1, 'Did you mean "plans"?'),
        ("plans:\n\tpro:", 2, "not tabs"),
        ("plans:\n  pro: !!python/name:os.getcwd", 2, "in quotes"),
        ("plans:\n---\nplans:", 3, "one policy"),
        ("plans:\n  a:\n    name: Café".encode("latin-1"), 3, "UTF-8"),
        ("endpoints:\n  *-list:\n    cost: 2", 2, '"*-list"'),
        ("endpoints:\n  GET /a/:\n  get /a/:", 3, "already on line 2"),
        ("limits:\n  - {rate: 5/day, endpoint: /a/}", 2, "under its endpoint"),
        ("rules:\n  a:\n    networks: |\n      192.0.2.1\n      192.0.2", 5, "203.0.113.7"),
        ("rules:\n  a:\n    networks:\n      - 192.0.2.1\n      - nope", 5, "203.0.113.7"),
        ("rules:\n  a:\n    user_agents:\n      BadBot\n      WorseBot", 4, '"user_agents: |"'),
        ("rules:\n  a:\n    networks: >\n      192.0.2.1 # one\n      192.0.2.2", 4, "join"),
        ("limits:\n  - 5/minute\n    burst: 3", 3, '"- rate: 200/minute"'),
        ("controls:\n  shadow_all: false", 2, "set it in the admin"),
        ("rules:\n  a:\n    expires_at: 01/02/2030", 3, "2030-01-31"),
        ("alert_rules:\n  a:\n    channels: [Ops]", 3, "in the admin"),
    ],
)
def test_a_mistake_names_its_line_and_the_fix(policy, text, line, says):
    message = policy.refusal(text)
    assert message.startswith(f"Line {line}: ")
    assert says in message


DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("# nothing\n", "empty"),
        ("#" * 10_000_001, "10 MB"),
        (DOUBLING, "250,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 200}]", "10 MB"),
        ("a: &a [*a]", "No anchor &a"),
        ("- " * 100 + "x", "nested"),
        ("[" * 100_000, "nest"),
        ("limits:\n" + "- 1/day\n" * 20_001, "20,000"),
    ],
    ids=["empty", "large", "doubling", "long aliases", "circular", "deep", "unclosed", "many"],
)
def test_a_file_out_of_bounds_is_refused(policy, text, says):
    assert says in policy.refusal(text, "--prune")
