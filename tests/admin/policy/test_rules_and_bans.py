import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.test import Client
from django.utils import timezone

from ratelimits.logins.bans import bans
from ratelimits.models import Ban, Change, Controls, Rule
from tests.admin.pages import ADMIN, errors, staff, submit, told
from tests.support.policy import make_plan, statuses

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _anonymous_plan(db):
    make_plan("1000/minute", default_for="anonymous")


def status_from(address):
    return statuses(Client(), 1, REMOTE_ADDR=address)[0]


def signs_in(password, address="203.0.113.7"):
    form = {"username": "ann", "password": password}
    return Client().post("/login/", form, REMOTE_ADDR=address).status_code


@pytest.fixture
def locked_out():
    User.objects.create_user("ann", password="right")
    assert [signs_in("wrong") for _ in range(5)] + [signs_in("right")] == [200] * 5 + [429]
    bans().write()


@pytest.fixture
def banned():
    until = timezone.now() + timedelta(hours=1)
    label = "2001:db8::/64"
    Ban.objects.create(kind="ban", subject=f"i{label}", label=label, expires_at=until)
    assert status_from("2001:db8::5") == 403


def test_fifty_thousand_pasted_networks_are_enforced_and_keep_the_list_small(admin_client):
    pasted = "\r\n".join(f"11.{n >> 8}.{n & 255}.0/25 ; SBL{n}" for n in range(50_000))

    page = submit(admin_client, "rule/add/", name="Feed", networks=pasted)

    assert "50,000 networks" in told(page)
    assert len(page.text) < 50_000
    assert (status_from("11.195.79.1"), status_from("11.195.79.200")) == (403, 200)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({}, "Give networks"),
        ({"networks": "# nothing yet"}, "Give networks"),
        ({"networks": "10.0.0.1\n\nexample.com"}, "Line 3: &quot;example.com&quot;"),
        ({"action": "allow", "user_agents": "curl"}, "block but never allow"),
    ],
)
def test_a_bad_rule_is_a_form_error(admin_client, typed, cause):
    assert cause in errors(submit(admin_client, "rule/add/", name="Rule", **typed))
    assert not Rule.objects.exists()


def test_a_rule_that_has_expired_already_is_pointed_out(admin_client):
    past = {"expires_at_0": "2001-01-01", "expires_at_1": "00:00"}

    assert "has expired" in told(
        submit(admin_client, "rule/add/", name="R", networks="::1", **past)
    )


def test_a_lockout_is_listed_and_lifted_in_the_admin(locked_out):
    support = staff("delete_ban")
    assert ">ann<" in support.get(f"{ADMIN}/ban/").text

    chosen = {"action": "lift_selected", "_selected_action": Ban.objects.get().pk}
    assert "Lifted: ann (name" in told(support.post(f"{ADMIN}/ban/", chosen, follow=True))

    assert signs_in("right") == 302
    assert not Ban.objects.exists()


def test_a_name_is_let_back_in_even_if_it_is_not_listed(admin_client, locked_out):
    Ban.objects.all().delete()

    admin_client.post(f"{ADMIN}/ban/lift/", {"who": " ANN "})

    assert signs_in("right") == 302


def test_a_browser_that_has_signed_in_before_is_listed_and_lifted(admin_client):
    User.objects.create_user("ann", password="right")
    browser = Client()

    def signs_in_again(password):
        return browser.post("/login/", {"username": "ann", "password": password}).status_code

    tries = ("right", *["wrong"] * 5, "right")
    assert [signs_in_again(password) for password in tries] == [302, *[200] * 5, 429]
    bans().write()
    assert "Known browser locked out of logins</td>" in admin_client.get(f"{ADMIN}/ban/").text

    page = admin_client.post(f"{ADMIN}/ban/lift/", {"who": "ann"}, follow=True)

    assert "Lifted: ann (known browser" in told(page)
    assert signs_in_again("right") == 302


@pytest.fixture
def locked_out_twice(locked_out):
    """The name ann, and the address that she calls from."""
    for number in range(6):
        form = {"username": f"other{number}", "password": "wrong"}
        Client().post("/login/", form, REMOTE_ADDR="203.0.113.7")


def test_the_admin_says_what_was_lifted_and_what_still_stands(admin_client, locked_out_twice):
    def lift(who):
        page = admin_client.post(f"{ADMIN}/ban/lift/", {"who": who}, follow=True)
        (message,) = page.context["messages"]
        return message.level_tag, message.message, signs_in("right")

    name, address = "ann (name locked out of logins)", "203.0.113.7 (address locked out of logins)"
    assert lift("anm") == ("warning", "Nothing was lifted: no ban or lockout matches.", 429)
    assert lift("ann") == ("warning", f"Lifted: {name}. Still in force: {address}.", 429)
    assert lift("203.0.113.7") == ("success", f"Lifted: {address}.", 302)
    lifts = Change.objects.filter(action="lifted", author="admin").order_by("pk")
    assert [change.summary for change in lifts] == [name, address]


def test_the_shell_says_what_still_stands_and_fails_on_a_mistyped_name(capsys, locked_out_twice):
    with pytest.raises(CommandError, match=r"No ban or lockout matches anm\.$"):
        call_command("ratelimits_bans", "lift", "anm", "ann")

    lifted = capsys.readouterr().out.splitlines()[1]
    assert re.fullmatch(r"ann: Lifted: ann .* Still in force: 203.0.113.7 .*", lifted)
    assert Change.objects.filter(action="lifted", author="ratelimits_bans").count() == 1


def test_lifting_needs_the_delete_permission_and_is_recorded(admin_client, banned):
    viewer, ban = staff("view_ban"), Ban.objects.get()
    assert viewer.post(f"{ADMIN}/ban/lift/", {"who": ban.label}).status_code == 403
    viewer.post(f"{ADMIN}/ban/", {"action": "lift_selected", "_selected_action": ban.pk})
    assert status_from("2001:db8::5") == 403

    admin_client.post(f"{ADMIN}/ban/lift/", {"who": ban.label})

    assert status_from("2001:db8::5") == 200
    assert Change.objects.values_list("action", "author").first() == ("lifted", "admin")


def test_a_ban_is_lifted_while_redis_is_down(own_redis, admin_client, banned):
    own_redis.kill()

    page = admin_client.post(f"{ADMIN}/ban/lift/", {"who": "2001:db8::9"}, follow=True)

    assert "Bans were lifted, but not lockouts" in told(page)
    assert status_from("2001:db8::5") == 200
    with pytest.raises(CommandError, match="Redis cannot be reached"):
        call_command("ratelimits_bans", "lift", "ann")


@pytest.mark.parametrize("who", [["Ann", "2001:DB8::77"], ["--all"]])
def test_the_shell_lists_and_lifts(capsys, locked_out, banned, who):
    Ban.objects.create(kind="ban", subject="i1", label="over", expires_at=timezone.now())
    call_command("ratelimits_bans", "list")
    listed = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[:2] for line in listed] == [["2001:db8::/64", "Banned"], ["ann", "Name"]]

    call_command("ratelimits_bans", "lift", *who)

    said = capsys.readouterr().out
    assert ("2001:db8::/64 (banned address)" in said, "ann (name" in said) == (True, True)
    assert (signs_in("right"), status_from("2001:db8::5")) == (302, 200)


def test_the_shell_lifts_nothing_unless_told_what(banned):
    with pytest.raises(CommandError, match="or --all"):
        call_command("ratelimits_bans", "lift")
    assert Ban.objects.exists()


def test_login_limits_are_edited_in_the_admin(admin_client):
    assert "usable rate" in errors(submit(admin_client, "controls/", login_per_name="often"))
    told(submit(admin_client, "controls/", login_per_name="1/hour"))

    assert [signs_in("wrong") for _ in range(2)] == [200, 429]
    assert Controls.objects.get().login_per_name == "1/hour"
