"""What only a browser shows: two staff at once, double clicks, pickers, pastes and phones."""

from django.contrib.auth.models import User

from ratelimits.models import Account, APIKey, Rule, tokens
from tests.admin.pages import ADMIN, staff
from tests.support.policy import keyed_client


def test_a_key_is_issued_and_copied_and_a_reload_issues_no_other(signed_in, live_server, acme):
    page, ann = signed_in, User.objects.create(username="ann")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{live_server}{ADMIN}/account/{acme.pk}/change/")
    page.set_viewport_size({"width": 1030, "height": 720})
    page.locator("#content h2").first.click(position={"x": 9, "y": 9})  # no tool covers its name
    page.get_by_role("link", name="Issue a key").click()
    page.fill("#id_name", "ci")
    page.click(".field-user .select2-selection")
    page.keyboard.type("an")
    page.locator(".select2-results").get_by_text("ann").click()
    page.click("[name=_save]")

    page.click("#copy-secret")
    page.get_by_text("Copied", exact=True).wait_for()
    secret = page.evaluate("navigator.clipboard.readText()")
    answer = page.request.get(f"{live_server}/api/private/", headers={"X-API-Key": secret})
    assert answer.json() == {"user": ann.pk}

    page.reload()
    assert "Audit trail" in page.content()
    assert secret not in page.content()
    assert APIKey.objects.get().account == acme


def test_a_paste_too_large_to_send_stays_in_the_form(signed_in, live_server, settings):
    page, settings.DATA_UPLOAD_MAX_MEMORY_SIZE = signed_in, 12_000
    page.goto(f"{live_server}{ADMIN}/rule/add/")
    page.fill("#id_name", "Feed")
    page.fill("#id_networks", f"::1 # {'x' * 12_000}")

    page.click("[name=_save]")
    assert "Split it" in page.locator("#id_networks").evaluate("list => list.validationMessage")

    page.fill("#id_networks", "2001:db8::1")
    page.click("[name=_save]")
    page.get_by_text("The list holds 1 network.").wait_for()
    assert Rule.objects.get().networks == "2001:db8::1"


def test_two_staff_edit_one_account_and_neither_edit_is_lost(signed_in, live_server, acme):
    first, second = signed_in, signed_in.context.browser.new_context().new_page()
    session = staff("change_account", name="bob").cookies["sessionid"].value
    second.context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
    for page in (first, second):
        page.goto(f"{live_server}{ADMIN}/account/{acme.pk}/change/")

    second.check("#id_suspended")
    second.fill("#id_name", "Acme (unpaid)")
    second.click("[name=_save]")
    second.get_by_text("1 account is suspended").wait_for()
    second.click("#agree")
    second.get_by_text("changed successfully").wait_for()
    first.fill("#id_name", "Acme Ltd")
    first.click("[name=_save]")

    first.get_by_text("bob changed this").wait_for()
    shown = first.locator("#conflicts tbody tr").all_inner_texts()
    assert shown == ["Name\tAcme (unpaid)\tAcme Ltd\tyours", "Suspended\tyes\tno\ttheirs"]
    first.click("[name=_save]")
    first.get_by_text("changed successfully").wait_for()
    assert Account.objects.values_list("name", "suspended").get() == ("Acme Ltd", True)


def test_a_double_click_on_issue_or_rotate_shows_the_one_keys_secret(signed_in, live_server, acme):
    page, sent = signed_in, []

    def drop_the_first_answer(route):
        """What a browser does when the second click comes before the answer to the first."""
        if route.request.method == "POST":
            sent.append(route.fetch().status)
        route.continue_()

    page.route("**/apikey/**", drop_the_first_answer)
    page.goto(f"{live_server}{ADMIN}/apikey/add/?account={acme.pk}")
    page.fill("#id_name", "ci")
    page.click("[name=_save]")
    issued = page.inner_text("#secret")
    page.goto(f"{live_server}{ADMIN}/apikey/{APIKey.objects.get().pk}/rotate/")
    page.click("#agree")
    rotated = page.inner_text("#secret")

    assert sent == [200, 200]
    digests = APIKey.objects.order_by("pk").values_list("digest", flat=True)
    assert list(digests) == [tokens.digest(issued), tokens.digest(rotated)]


def test_a_long_name_does_not_widen_a_phone(signed_in, live_server, acme):
    page, key = signed_in, keyed_client(acme, name="k" * 100).key
    Account.objects.update(name="W" * 200)
    page.set_viewport_size({"width": 390, "height": 800})

    for url in (
        f"account/{acme.pk}/change",
        f"account/{acme.pk}/delete",
        f"apikey/{key.pk}/change",
    ):
        page.goto(f"{live_server}{ADMIN}/{url}/")
        headings = page.locator("#content > h2, .breadcrumbs")
        assert max(headings.evaluate_all("all => all.map(e => e.scrollWidth)")) <= 390, url
