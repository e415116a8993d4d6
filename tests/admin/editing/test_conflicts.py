"""A form or an action that was opened before a colleague's edit, and one that is sent twice."""

import contextlib
import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client, RequestFactory
from django.utils import timezone

from ratelimits.models import (
    Account,
    AlertRule,
    Ban,
    Change,
    Controls,
    Limit,
    Override,
    Rule,
    Submission,
)
from ratelimits.models.changes import acting
from ratelimits.views import submissions
from tests.admin.pages import ADMIN, again, effects, filled, submit, told
from tests.support.policy import keyed_client, make_plan


def opened(client, page, new_rows=None, **typed):
    """Open a form now. Call the result to send it."""
    url = f"{ADMIN}/{page}"
    form = filled(client.get(url), new_rows, **typed)
    return lambda: client.post(url, form, follow=True)


def conflicts(response):
    return [tuple(conflict) for conflict in response.context["conflicts"]]


def rates(plan):
    return [limit.rate for limit in plan.limits.all()]


def test_a_stale_form_does_not_undo_a_suspension(admin_client, acme):
    save = opened(admin_client, f"account/{acme.pk}/change/", contact_email="a@example.com")
    with acting("bob"):
        acme.suspended = True
        acme.save()

    page = save()

    assert conflicts(page) == [("Suspended", "yes", "no", False)]
    assert "bob changed this" in page.text
    assert Account.objects.get().contact_email == ""
    told(again(admin_client, page))
    assert Account.objects.values_list("suspended", "contact_email").get() == (
        True,
        "a@example.com",
    )


def test_two_edits_of_one_field_are_both_shown_and_the_second_can_win(admin_client):
    save = opened(admin_client, "controls/", scale_percent=300)
    Controls.objects.create(scale_percent=200, ban_minutes=99)

    page = save()

    assert [conflict[1:] for conflict in conflicts(page)] == [
        ("200", "300", True),
        ("99", "15", False),
    ]
    told(again(admin_client, page))
    assert (Controls.load().scale_percent, Controls.load().ban_minutes) == (300, 99)


def test_a_stale_form_does_not_undo_a_rotation_or_edit_a_revoked_key(admin_client, acme):
    key = keyed_client(acme).key
    save = opened(admin_client, f"apikey/{key.pk}/change/", name="renamed")
    key.rotate(timedelta(hours=1))

    told(again(admin_client, save()))

    key.refresh_from_db()
    assert key.name == "renamed"
    assert key.expires_at < timezone.now() + timedelta(hours=2)
    save = opened(admin_client, f"apikey/{key.pk}/change/", name="late")
    key.revoke()
    assert "revoked after you opened it" in told(save())


def test_inline_rows_that_were_added_edited_and_deleted_are_merged(admin_client):
    plan = make_plan("1/second", "2/minute", "3/hour", "4/day")
    second, minute, hour, _day = plan.limits.all()
    typed = {"limits-1-rate": "20/minute", "limits-3-rate": "40/day"}
    save = opened(
        admin_client, f"plan/{plan.pk}/change/", {"limits": [{"rate": "5/week"}]}, **typed
    )
    second.delete()
    minute.delete()
    hour.rate = "30/hour"
    hour.save()
    Limit.objects.create(plan=plan, rate="6/month")

    page = save()

    assert [(theirs, kept) for _what, theirs, _yours, kept in conflicts(page)] == [
        *(("30/hour", False), ("added", False), ("deleted", False), ("deleted", True))
    ]
    assert "Rate: 20/minute" in conflicts(page)[-1][2]
    told(again(admin_client, page))
    assert rates(plan) == ["30/hour", "40/day", "6/month", "5/week", "20/minute"]


def test_an_extended_override_survives_a_stale_account_form(admin_client, acme):
    end = timezone.now().replace(microsecond=0) + timedelta(days=1)
    override = Override.objects.create(account=acme, percent=200, ends_at=end, reason="Launch")
    save = opened(admin_client, f"account/{acme.pk}/change/", **{"overrides-0-reason": "Sale"})
    Override.objects.update(ends_at=end + timedelta(days=7))  # even with no signal

    told(again(admin_client, save()))

    override.refresh_from_db()
    assert (override.reason, override.ends_at) == ("Sale", end + timedelta(days=7))


def test_a_long_list_shows_only_the_lines_that_differ(admin_client):
    lines = [f"203.0.113.{n}" for n in range(200)]
    rule = Rule.objects.create(name="Feed", networks="\n".join(lines))
    mine = "\r\n".join([*lines, "192.0.2.1"])
    save = opened(admin_client, f"rule/{rule.pk}/change/", networks=mine)
    rule.networks += "\n192.0.2.2"
    rule.save()

    both = "\n(and 200 lines that are in both)"
    assert conflicts(save()) == [("Networks", f"192.0.2.2{both}", f"192.0.2.1{both}", True)]


def test_a_list_of_ticks_is_merged_and_recorded(admin_client, acme):
    rule = AlertRule.objects.create(name="Loud")
    save = opened(admin_client, f"alertrule/{rule.pk}/change/", name="Louder")
    with acting("bob"):
        rule.plans.add(acme.plan)

    page = save()

    assert conflicts(page) == [("Plans", "Basic", "", False)]
    told(again(admin_client, page))
    assert list(AlertRule.objects.get(name="Louder").plans.all()) == [acme.plan]
    assert Change.objects.get(author="bob").edits == [["plans", "", "Basic"]]


def test_an_action_shows_what_happened_after_it_was_opened(admin_client, acme):
    pro, max_ = make_plan("9/day", slug="pro"), make_plan("99/day", slug="max")
    move = opened(admin_client, f"traffic/plan/{acme.subject}/", plan=pro.pk)
    acme.change_plan(max_, by="bob")

    page = move()

    assert "bob: changed account Acme (plan: Basic → Max)" in page.text
    page = again(admin_client, page)
    assert "1 account moves from “Max” to “Pro”. Acme" in effects(page)
    assert "Acme is now on Pro" in told(again(admin_client, page))


def test_an_action_from_a_stale_list_does_nothing(admin_client):
    end = timezone.now() + timedelta(hours=1)
    ban = Ban.objects.create(kind="ban", subject="i192.0.2.1", label="192.0.2.1", expires_at=end)
    lift = opened(admin_client, "ban/", action="lift_selected", _selected_action=ban.pk, index=0)
    ban.expires_at += timedelta(days=1)
    ban.save()

    assert "Nothing was done" in told(lift())
    assert Ban.objects.exists()


def test_a_form_that_is_sent_twice_acts_once(admin_client, acme):
    fields = {"account": acme.pk, "percent": 200, "reason": "Launch"}
    for page, typed in {
        "override/add/": fields,
        f"traffic/reset/{acme.subject}/": {},
        f"traffic/raise/{acme.subject}/": {"to": "300%", "reason": "x"},
    }.items():
        save, recorded = opened(admin_client, page, **typed), Change.objects.count()

        first, second = save(), save()

        assert "sent twice" in told(second)
        assert second.redirect_chain == first.redirect_chain
        assert Change.objects.count() == recorded + 1, page


def test_a_form_with_an_error_has_not_been_used_up(admin_client, acme):
    save = opened(admin_client, "account/add/", name="Two", slug="acme", plan=acme.plan_id)
    assert not save().redirect_chain
    acme.delete()

    assert "added successfully" in told(save())


@pytest.mark.parametrize("version", ["{", "[]", '{"": 1}', '{"": {"": 5}}'])
def test_a_garbled_version_is_a_bad_request(admin_client, acme, version):
    assert submit(admin_client, f"account/{acme.pk}/change/", _version=version).status_code == 400


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_forms_that_arrive_together_act_once_and_lose_nothing(admin_client, acme):
    def at_once(page, *edits):
        url, start = f"{ADMIN}/{page}", threading.Barrier(len(edits))
        form = filled(admin_client.get(url))

        def post(typed):
            client = Client()
            client.cookies = copy.deepcopy(admin_client.cookies)
            start.wait()
            with contextlib.closing(connection):
                return client.post(url, form | typed)

        with ThreadPoolExecutor(len(edits)) as pool:
            return list(pool.map(post, edits))

    issued = at_once("apikey/add/", *[{"account": acme.pk, "name": "ci"}] * 4)
    assert len({re.search(r'id="secret">(\w+)', page.text)[1] for page in issued}) == 1
    assert acme.keys.count() == 1

    edited = at_once(f"account/{acme.pk}/change/", *({"name": f"Name {n}"} for n in range(4)))
    assert sorted(page.status_code for page in edited) == [200, 200, 200, 302]
    assert sum('id="conflicts"' in page.text for page in edited) == 3


def test_the_row_that_edits_lock_is_there_from_the_start_and_stays(db):
    """Two transactions that race to insert it deadlock on MariaDB."""
    lock = Submission.objects.filter(digest=Submission.LOCK)
    assert lock.update(at=timezone.now() - timedelta(days=400)) == 1
    submissions.claim(RequestFactory().post("/"))
    assert lock.exists()
