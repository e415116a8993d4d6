from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.urls import reverse
from django.utils import timezone

from ratelimits.admin.customers.accounts import MEMBERS_INLINE
from ratelimits.models import Account, Change, Membership, Override
from tests.admin.pages import ADMIN, errors, staff, submit, told
from tests.support.policy import keyed_client, make_account, make_plan, statuses

RAISE = {"ends_at_0": "2099-01-01", "ends_at_1": "00:00", "reason": "Launch"}


def test_a_new_account_takes_members_and_an_override_with_its_author(admin_client, admin_user):
    plan, ann = make_plan("1/minute"), User.objects.create(username="ann")
    rows = {
        "memberships": [{"user": ann.pk}],
        "overrides": [{"limit": plan.limits.get().pk, "amount": 2, **RAISE}],
    }
    fields = {"name": "Acme", "slug": "acme", "plan": plan.pk, "time_zone": "america/new york"}

    told(submit(admin_client, "account/add/", rows, **fields))

    account = Account.objects.get()
    assert (list(account.members.all()), account.time_zone) == ([ann], "America/New_York")
    assert account.overrides.get().author == admin_user
    assert statuses(keyed_client(account), 3) == [200, 200, 429]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ({}, "either an amount or a percentage"),
        ({"amount": 5}, "which limit"),
        ({"percent": 200, "ends_at_0": "2001-01-01"}, "after the start"),
    ],
)
def test_a_bad_override_is_a_form_error(admin_client, acme, override, cause):
    page = submit(admin_client, f"account/{acme.pk}/change/", {"overrides": [RAISE | override]})

    assert cause in errors(page)


def test_an_override_must_be_of_a_limit_on_the_accounts_plan(admin_client, acme):
    foreign = make_plan("9/hour", slug="other").limits.get()
    assert "9 an hour" not in admin_client.get(f"{ADMIN}/account/{acme.pk}/change/").text

    page = submit(
        admin_client, "override/add/", account=acme.pk, limit=foreign.pk, amount=1, **RAISE
    )
    assert "not on the account" in errors(page)

    told(submit(admin_client, "override/add/", account=acme.pk, percent=50, **RAISE))
    page = submit(admin_client, f"override/{Override.objects.get().pk}/change/", limit=foreign.pk)
    assert "not on the account" in errors(page)


def test_an_override_keeps_its_author_and_does_not_stop_a_change_of_plan(admin_client, acme):
    support = staff("add_override", "view_override", "view_account")
    limit, other = acme.plan.limits.first(), make_plan(slug="other")
    told(submit(support, "override/add/", account=acme.pk, limit=limit.pk, amount=9, **RAISE))
    assert "icon-yes" in support.get(f"{ADMIN}/override/?period=now").text

    for _ in range(2):
        told(submit(admin_client, f"account/{acme.pk}/change/", plan=other.pk))

    assert Override.objects.get().author == support.user
    assert "icon-yes" not in support.get(f"{ADMIN}/override/?period=now").text


def test_moving_an_override_takes_it_from_the_first_account_at_once(admin_client, acme):
    end, client = timezone.now() + timedelta(days=1), keyed_client(acme)
    override = Override.objects.create(account=acme, percent=0, ends_at=end, reason="Abuse")
    assert statuses(client, 1) == [403]
    other = make_account(acme.plan, "other")

    told(submit(admin_client, f"override/{override.pk}/change/", account=other.pk))

    assert statuses(client, 1) == [200]


def test_a_user_is_in_one_account_at_most(admin_client, acme):
    ann, other = User.objects.create(username="ann"), make_account(acme.plan, "other")
    row = {"user": ann.pk}

    page = submit(admin_client, f"account/{acme.pk}/change/", {"memberships": [row, row]})
    assert "duplicate" in errors(page)

    acme.members.add(ann)
    page = submit(admin_client, f"account/{other.pk}/change/", {"memberships": [row]})
    assert "already a member" in errors(page)


def test_an_account_with_many_members_is_editable_and_links_to_them(admin_client, acme):
    users = User.objects.bulk_create(User(username=f"u{n}") for n in range(MEMBERS_INLINE + 1))
    Membership.objects.bulk_create(Membership(account=acme, user=user) for user in users)

    html = admin_client.get(f"{ADMIN}/account/{acme.pk}/change/").text
    told(submit(admin_client, f"account/{acme.pk}/change/", suspended="on"))

    link = f"{ADMIN}/membership/?account__id__exact={acme.pk}"
    assert link in html
    assert "memberships-0-user" not in html
    assert admin_client.get(link).context["cl"].result_count == MEMBERS_INLINE + 1
    assert statuses(keyed_client(acme), 1) == [403]


def test_users_are_searched_a_page_at_a_time_by_those_who_pick_them(db):
    User.objects.bulk_create(User(username=f"Ann{n:02}") for n in range(25))
    url, picker = f"{ADMIN}/account/users/", staff("add_membership")

    first, second = (picker.get(url, {"term": "ann", "page": n}).json() for n in ("x", 2))

    assert (len(first["results"]), first["pagination"]["more"]) == (20, True)
    assert [found["text"] for found in second["results"]] == [f"Ann{n}" for n in range(20, 25)]
    assert staff("view_account", name="viewer").get(url).status_code == 403


def test_an_accounts_keys_are_shown_only_to_those_who_may_see_keys(admin_client, acme):
    hint, page = keyed_client(acme).key.hint, f"{ADMIN}/account/{acme.pk}/change/"

    assert hint in admin_client.get(page).text
    assert hint not in staff("change_account").get(page).text


def test_deleting_an_account_stops_its_keys_and_records_who_did_it(admin_client, acme):
    client = keyed_client(acme)
    assert statuses(client, 1) == [200]

    submit(admin_client, f"account/{acme.pk}/delete/")

    assert statuses(client, 1) == [401]
    deleted = Change.objects.filter(action="deleted").values_list("kind", "author")
    assert set(deleted) == {("account", "admin"), ("apikey", "admin")}


def test_the_list_and_the_form_link_to_the_support_page(acme):
    support, link = staff("view_account"), reverse("admin:ratelimits_client", args=[acme.subject])

    for page in ("", f"{acme.pk}/change/"):
        assert f'href="{link}"' in support.get(f"{ADMIN}/account/{page}").text
    assert support.get(link).status_code == 200


def test_a_raise_shows_its_end_and_is_extended_by_granting_it_again(admin_client, acme, clock):
    page, typed = f"traffic/raise/{acme.subject}/", {"to": "200%", "reason": "Launch"}
    assert "until 2031-01-16 12:00:00 UTC" in told(submit(admin_client, page, **typed))

    assert "already runs until" in submit(admin_client, page, seconds=3600, **typed).text
    longer = submit(admin_client, page, seconds=3 * 86400, **typed)

    assert "until 2031-01-18 12:00:00 UTC" in told(longer)
    assert Override.objects.get().ends_at.day == 18


def test_the_list_links_to_keys_only_for_staff_who_may_see_them(acme):
    assert "/apikey/" not in staff("view_account").get(f"{ADMIN}/account/").text
    reader = staff("view_account", "view_apikey", name="reader")
    assert f"/apikey/?account__id__exact={acme.pk}" in reader.get(f"{ADMIN}/account/").text
