"""What a browser shows of a refusal."""

import re

import pytest

from ratelimits.templatetags.ratelimits_tags import wait_in_words
from tests.support.policy import make_plan

pytestmark = pytest.mark.django_db


def refused(client):
    client.get("/plain/")
    page = client.get("/plain/", headers={"Accept": "text/html"})
    assert page.status_code == 429
    return page.text.replace("\xa0", " ")


def test_the_page_says_the_wait_in_words_and_leads_to_the_plan(client, clock, mount):
    mount()
    make_plan("1/day", default_for="anonymous", public=True)
    clock.advance(30 * 60 + 10)

    page = refused(client)

    assert "Try again in 11 hours, 30 minutes." in page
    assert re.findall(r'href="(.*?)"', page) == ["/limits/plans/#basic", "", "/"]
    assert 'id="basic"' in client.get("/limits/plans/?format=html").text


@pytest.mark.parametrize("public", [True, False])
def test_there_is_no_link_to_a_plan_that_is_not_published(client, mount, public):
    make_plan("1/day", default_for="anonymous", public=public)
    if not public:
        mount()

    assert re.findall(r'href="(.*?)"', refused(client)) == ["", "/"]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (1, "1 second"),
        (59, "59 seconds"),
        (61, "2 minutes"),
        (3600, "1 hour"),
        (86_401, "1 day, 1 hour"),
        (16 * 86_400 + 1, "17 days"),
    ],
)
def test_a_wait_is_never_said_to_be_shorter_than_it_is(seconds, words):
    assert wait_in_words(seconds).replace("\xa0", " ") == words
