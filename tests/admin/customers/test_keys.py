import logging
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.contrib.sessions.models import Session
from django.core import serializers
from django.db import connection
from django.test import Client
from django.utils import timezone
from django.utils.html import strip_tags

from ratelimits.admin.customers.keys import APIKeyAdmin
from ratelimits.models import APIKey, Change, Endpoint
from ratelimits.reporting import periodic
from tests.admin.pages import ADMIN, again, effects, errors, filled, send, staff, submit, told
from tests.support.policy import keyed_client, make_account, statuses

KEEPER = ("add_apikey", "change_apikey", "view_account")
ADD = f"{ADMIN}/apikey/add/"


def secret_on(page):
    return re.search(r'id="secret">(\w+)<', page.text)[1]


def works(secret):
    return statuses(Client(headers={"X-API-Key": secret}), 1) == [200]


def everything_stored():
    with connection.cursor() as cursor:
        tables = connection.introspection.table_names()
        rows = []
        for table in tables:
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            rows += cursor.fetchall()
    return f"{rows} {[session.get_decoded() for session in Session.objects.all()]}"


def test_the_secret_is_shown_once_and_kept_nowhere(admin_client, acme, caplog):
    caplog.set_level(logging.DEBUG)

    page = submit(admin_client, f"apikey/add/?account={acme.pk}", name="ci", scopes="read")

    secret, key = secret_on(page), APIKey.objects.get()
    assert works(secret)
    assert "no-store" in page["Cache-Control"]
    assert not page.redirect_chain
    assert key.scopes == ["read"]
    assert abs(key.expires_at - timezone.now() - timedelta(days=90)) < timedelta(minutes=5)
    later = [admin_client.get(f"{ADMIN}/apikey/{p}").text for p in ("", f"{key.pk}/change/")]
    stored = everything_stored()
    assert key.digest in stored
    dump = serializers.serialize("json", [key])
    for place in (stored, caplog.text, page.headers, admin_client.cookies, dump, *later):
        assert secret[3:40] not in str(place)


def test_a_crash_while_showing_the_secret_reports_none_and_issues_no_key(
    admin_client, acme, settings, mailoutbox, monkeypatch
):
    form = filled(admin_client.get(ADD), account=acme.pk, name="ci")
    settings.ADMINS = (
        ["ops@example.com"] if hasattr(settings, "TASKS") else [("", "ops@example.com")]
    )
    handler = next(h for h in logging.getLogger("django").handlers if hasattr(h, "include_html"))
    monkeypatch.setattr(handler, "include_html", True)
    monkeypatch.setattr(APIKeyAdmin, "render", lambda self, *arguments: 1 / 0)
    admin_client.raise_request_exception = False

    assert admin_client.post(ADD, form).status_code == 500

    report = mailoutbox[0].alternatives[0][0]
    assert "show_secret" in report
    assert not re.search(r"rl_[0-9a-f]{20}", report)
    assert not APIKey.objects.exists()


@pytest.mark.parametrize("rotating", [False, True])
def test_a_form_sent_twice_gives_one_key_and_shows_its_secret_for_a_minute(
    admin_client, acme, rotating
):
    url = f"{ADMIN}/apikey/{keyed_client(acme).key.pk}/rotate/" if rotating else ADD
    form = filled(admin_client.get(url), account=acme.pk, name="ci")

    first, second = (secret_on(admin_client.post(url, form)) for _ in range(2))

    assert first == second
    assert works(second)
    assert APIKey.objects.count() == 1 + rotating
    assert second[3:40] not in everything_stored()
    assert form["_token"] not in everything_stored()

    APIKey.objects.update(created_at=timezone.now() - timedelta(seconds=61))
    late = admin_client.post(url, form, follow=True)
    assert "already issued the key" in told(late)
    assert second not in late.text
    assert APIKey.objects.count() == 1 + rotating


def test_one_users_form_shows_no_secret_to_another(admin_client, acme):
    form = filled(admin_client.get(ADD), account=acme.pk, name="ci")

    assert secret_on(admin_client.post(ADD, form)) != secret_on(staff(*KEEPER).post(ADD, form))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"scopes": "read <b>"}, "is not a scope"),
        ({"networks": "10.0.0.1\n10.0.0.256"}, "Line 2"),
        ({"expires_at_0": "2001-01-01"}, "in the past"),
        ({"account": ""}, "required"),
    ],
)
def test_a_bad_key_is_a_form_error(admin_client, acme, typed, cause):
    page = submit(admin_client, "apikey/add/", **{"account": acme.pk, "name": "ci"} | typed)

    assert cause in errors(page)
    assert not APIKey.objects.exists()


def test_a_keys_account_and_user_are_fixed_but_the_rest_is_not(admin_client, admin_user, acme):
    client, other = keyed_client(acme), make_account(acme.plan, "other")
    assert statuses(client, 1) == [200]
    typed = {"account": other.pk, "user": admin_user.pk, "networks": "192.0.2.0/24"}

    told(submit(admin_client, f"apikey/{client.key.pk}/change/", **typed))

    key = APIKey.objects.get()
    assert (key.account, key.user) == (acme, None)
    assert statuses(client, 1) == [403]
    assert Change.objects.first().summary.endswith("(allowed networks: — → 192.0.2.0/24)")


@pytest.mark.parametrize("right", ["superuser", "permission", "inactive"])
def test_staff_get_no_key_of_a_user_with_more_rights(acme, right):
    keeper = staff(*KEEPER)
    boss = User.objects.create(
        username="boss", is_superuser=right == "superuser", is_active=right != "inactive"
    )
    if right == "permission":
        boss.user_permissions.add(Permission.objects.get(codename="delete_user"))
    key = keyed_client(acme, user=boss).key
    page = f"{ADMIN}/apikey/{key.pk}"

    issuing = submit(keeper, "apikey/add/", account=acme.pk, name="x", user=boss.pk)
    assert "rights that you do not have" in errors(issuing)
    assert keeper.post(f"{page}/rotate/", {"overlap": 24}).status_code == 403
    assert keeper.post(f"{page}/change/", {"name": "x", "scopes": "all"}).status_code == 403
    assert APIKey.objects.get().scopes == []

    submit(keeper, f"apikey/{key.pk}/revoke/")
    assert APIKey.objects.get().revoked_at


def test_staff_may_issue_a_key_for_an_ordinary_user(acme):
    ann = User.objects.create(username="ann")

    page = submit(staff(*KEEPER), "apikey/add/", account=acme.pk, name="x", user=ann.pk)

    answer = Client(headers={"X-API-Key": secret_on(page)}).get("/api/private/")
    assert answer.json() == {"user": ann.pk}


@pytest.mark.parametrize("hours", [0, 24])
def test_rotation_shows_one_successor_and_keeps_the_old_key_for_the_overlap(acme, hours):
    old, keeper = keyed_client(acme), staff(*KEEPER)
    rotate = f"apikey/{old.key.pk}/rotate/"

    page = submit(keeper, rotate, overlap=hours)

    assert "no-store" in page["Cache-Control"]
    assert works(secret_on(page))
    assert works(old.secret) is bool(hours)
    assert secret_on(page) not in everything_stored()
    assert "rotated already" in submit(keeper, rotate).text
    assert APIKey.objects.count() == 2


def test_rotating_needs_the_right_to_issue_and_revoking_the_right_to_change(acme):
    page = f"{ADMIN}/apikey/{keyed_client(acme).key.pk}"
    editor, viewer = staff("change_apikey"), staff("view_apikey", "add_apikey", name="viewer")

    assert editor.post(f"{page}/rotate/", {"overlap": 0}).status_code == 403
    assert viewer.post(f"{page}/rotate/", {"overlap": 0}).status_code == 403
    assert viewer.post(f"{page}/revoke/", {"confirmed": "yes"}).status_code == 403
    assert "/revoke/" not in viewer.get(f"{page}/change/").text
    assert APIKey.objects.get().status == "active"


def test_revoking_asks_first_and_is_final(admin_client, acme):
    client = keyed_client(acme)
    page = f"apikey/{client.key.pk}"

    admin_client.get(f"{ADMIN}/{page}/revoke/?confirmed=yes")
    assert works(client.secret)
    assert "1 key was revoked" in told(submit(admin_client, f"{page}/revoke/"))

    assert not works(client.secret)
    assert admin_client.post(f"{ADMIN}/{page}/change/", {"name": "x"}).status_code == 403
    assert "cannot be rotated" in admin_client.post(f"{ADMIN}/{page}/rotate/", {"overlap": 0}).text
    assert APIKey.objects.count() == 1


@pytest.mark.parametrize(("across", "left"), [(0, 2), (1, 1)])
def test_several_keys_are_revoked_from_the_list(admin_client, acme, across, left):
    keys = [keyed_client(acme, name=name).key for name in ("leak-1", "leak-2", "safe")]
    url = f"{ADMIN}/apikey/?q=leak"
    chosen = {"_selected_action": keys[0].pk, "select_across": across, "index": 0}

    asking = admin_client.post(url, {"action": "revoke_selected", **chosen})
    assert not APIKey.objects.exclude(revoked_at=None).exists()
    admin_client.post(url, filled(asking))

    assert admin_client.get(f"{ADMIN}/apikey/?status=active").context["cl"].result_count == left


def test_a_keys_page_shows_who_did_what_and_its_use(admin_client, acme):
    page = submit(staff(*KEEPER), "apikey/add/", account=acme.pk, name="ci")
    key, client = APIKey.objects.get(), Client(headers={"X-API-Key": secret_on(page)})
    assert statuses(client, 1, "/api/report/") + statuses(client, 3) == [200, 200, 200, 429]
    statuses(keyed_client(acme), 1)
    periodic.run()
    submit(admin_client, f"apikey/{key.pk}/rotate/")
    submit(admin_client, f"apikey/{key.pk}/revoke/")

    page = admin_client.get(f"{ADMIN}/apikey/{key.pk}/change/")

    trail = [(change.action, change.author) for change in page.context["trail"]]
    assert trail == [("revoked", "admin"), ("rotated", "admin"), ("issued", "staff")]
    assert "<td>staff</td><td>issued</td>" in page.text
    assert "<td>report</td><td>1</td><td>1</td><td>0</td>" in page.text
    lookups = [row for row in page.context["use"] if row["endpoint"] == "lookup"]
    assert [sum(row[f"{n}_sum"] for row in lookups) for n in ("allowed", "refused")] == [2, 1]


def test_an_overlap_past_the_keys_expiry_is_said_to_be_cut_short(admin_client, acme):
    for days, cut in ((2, True), (9, False)):
        key = keyed_client(acme, expires_at=timezone.now() + timedelta(days=days)).key
        page = f"apikey/{key.pk}/rotate/"

        assert "no overlap makes it last longer" in admin_client.get(f"{ADMIN}/{page}").text
        assert ("That is its own expiry" in submit(admin_client, page, overlap=168).text) == cut


def test_the_list_gives_each_keys_true_state(admin_client, acme):
    keyed_client(acme, expires_at=timezone.now() - timedelta(days=1))
    keyed_client(acme).key.revoke()
    keyed_client(acme, user=User.objects.create(username="ann", is_active=False))
    keyed_client(make_account(acme.plan, "late", suspended=True))
    keyed_client(acme)

    html = admin_client.get(f"{ADMIN}/apikey/").text

    states = [strip_tags(cell) for cell in re.findall(r'"field-state">(.*?)</td>', html)]
    assert states == ["active", "account suspended", "user deactivated", "revoked", "expired"]


def test_the_link_after_issuing_opens_for_staff_who_may_only_issue(acme):
    issuer = staff("add_apikey")

    page = submit(issuer, "apikey/add/", account=acme.pk, name="ci")

    assert issuer.get(re.search(r'id="key-page" href="(.*?)"', page.text)[1]).status_code == 200


def test_a_key_is_found_by_its_secret_or_hint_and_the_secret_reaches_no_url(admin_client, acme):
    client, _other = keyed_client(acme), keyed_client(make_account(acme.plan, "other"))
    hint, secret = client.key.hint, client.secret
    assert (
        f'method="post" action="{ADMIN}/apikey/search/' in admin_client.get(f"{ADMIN}/apikey/").text
    )

    for typed in (
        secret,
        f" Bearer {secret}\n",
        hint,
        hint.replace("…", "..."),
        secret[-6:].upper(),
    ):
        page = admin_client.post(f"{ADMIN}/apikey/search/", {"q": typed}, follow=True)
        assert list(page.context["cl"].result_list) == [client.key], typed
        assert secret[3:20] not in f"{page.redirect_chain} {page.text}"
        found = admin_client.post(f"{ADMIN}/traffic/find/", {"q": typed})
        assert found["Location"].endswith(f"/{acme.subject}/?sender=k{client.key.pk}"), typed

    page = admin_client.post(f"{ADMIN}/apikey/search/", {"q": secret[:50]}, follow=True)
    assert "No key has that secret" in told(page)
    assert secret[3:20] not in f"{page.redirect_chain} {page.text}"


def test_scopes_are_read_as_words(acme):
    key = keyed_client(acme, scopes="a:read b:write").key
    endpoint = Endpoint.objects.create(match="report", scopes="a:read b:write")
    viewer = staff("view_apikey", "view_endpoint")

    for page in (f"apikey/{key.pk}", f"endpoint/{endpoint.pk}"):
        assert '"readonly">a:read b:write<' in viewer.get(f"{ADMIN}/{page}/change/").text


def test_a_key_is_capped_on_its_page(admin_client, acme):
    client = keyed_client(acme)

    page = send(admin_client, f"apikey/{client.key.pk}/change/", {"limits": [{"rate": "1/day"}]})

    assert effects(page) == ["The key “test” is capped at 1 a day, per key."]
    told(again(admin_client, page))
    assert statuses(client, 2) == [200, 429]
