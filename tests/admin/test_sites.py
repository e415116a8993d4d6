"""The pages under django-unfold, and on an AdminSite of the site's own."""

import re

import pytest
from django.contrib import admin
from django.urls import path

import ratelimits.admin
from ratelimits.models import Plan
from tests.admin.pages import again, filled
from tests.admin.test_every_page import pages_of, populate
from tests.support.site import Site


class OwnPlanAdmin(admin.ModelAdmin):
    pass


ops = admin.AdminSite(name="ops")
ratelimits.admin.register(ops)
urlpatterns = [path("admin/", admin.site.urls), path("ops/", ops.urls)]


def every_page(rows):
    client = rows["account"].subject
    insight = ("", "find/", *(f"{page}/{client}/" for page in ("client", "reset", "raise", "plan")))
    others = ("", "alert/", "alertrule/", "alertrule/add/", "delivery/")
    others += (*(f"traffic/{page}" for page in insight), f"plan/{rows['plan'].pk}/delete/")
    return [*pages_of(rows), *(f"/admin/ratelimits/{page}" for page in others)]


@pytest.mark.urls(__name__)
def test_on_a_custom_site_every_page_opens_and_links_within_it(admin_client):
    rows = populate("x")

    for url in every_page(rows):
        page = admin_client.get(url.replace("/admin/", "/ops/"))
        assert page.status_code == 200, url
        assert not re.findall(r'="/admin/[^"]*', page.text), url

    url = f"/ops/ratelimits/apikey/{rows['apikey'].pk}/revoke/"
    done = again(admin_client, admin_client.get(url))
    assert done.redirect_chain[0][0].startswith("/ops/")
    form = filled(admin_client.get("/ops/ratelimits/apikey/add/"), account=rows["account"].pk)
    issued = admin_client.post("/ops/ratelimits/apikey/add/", form | {"name": "ci"})
    assert 'id="key-page" href="/ops/' in issued.text


def test_a_sites_own_page_for_a_model_is_kept():
    site = admin.AdminSite(name="own")
    site.register(Plan, OwnPlanAdmin)

    ratelimits.admin.register(site)

    assert isinstance(site.get_model_admin(Plan), OwnPlanAdmin)


UNDER_UNFOLD = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from django.test.utils import setup_test_environment
from tests.admin.pages import *
from tests.admin.test_sites import every_page, populate
setup_test_environment()
call_command("check")
client, rows = Client(), populate("x")
client.force_login(User.objects.create_superuser("boss"))
for url in every_page(rows):
    page = client.get(url)
    assert page.status_code == 200 and "unfold/css/styles.css" in page.text, url
page = f"account/{rows['account'].pk}/change/"
asking = send(client, page, suspended="on")
Account.objects.update(name="Renamed")
conflict = again(client, asking)
told(again(client, again(client, conflict)))
rotated = submit(client, f"apikey/{rows['apikey'].pk}/rotate/")
print(effects(asking), 'id="conflicts"' in conflict.text, 'id="secret"' in rotated.text)
print(*Account.objects.values_list("name", "suspended").get())
"""


def test_under_unfold_every_page_opens_and_edits_are_guarded(tmp_path):
    with Site(tmp_path, settings="INSTALLED_APPS.insert(0, 'unfold')") as site:
        assert site.shell(UNDER_UNFOLD).splitlines()[-2:] == [
            "['1 account is suspended: all its calls get a 403. x'] True True",
            "Renamed True",
        ]
