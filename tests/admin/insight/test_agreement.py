"""The support page's verdict is a real request's, whatever the policy."""

import random
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django.utils import timezone

from ratelimits.decorators import cost, exempt, rate_limit
from ratelimits.models import Ban, Controls, Credit, Endpoint, Limit, Membership, Override, Rule
from ratelimits.templatetags.ratelimits_tags import wait_in_words
from tests.admin.insight.pages import part, support, words
from tests.support.policy import keyed_client, make_account, make_plan

URLS = ("/api/lookup/", "/api/report/", "/plain/", "/coded/", "/dear/", "/free/", "/nowhere/")
MATCHES = ("/api/*", "report", "/api/report/", "plain", "/coded/", "/nowhere/")
ADDRESSES = ("203.0.113.7", "203.0.113.200", "198.51.100.1", "2001:db8::7")
RATES = ("2/minute", "3/hour", "4/day", "6/month", "0/2h", "2 concurrent", "50/week")
SEEDS, CALLS = 8, 24


def view():
    return lambda request: HttpResponse()


def make_policy(chance):
    """Returns each sender's subject, its `sender` on the page, and its test client."""
    pick, maybe = chance.choice, lambda share: chance.random() < share

    def limits(count, **where):
        for rate in chance.sample(RATES, count):
            if rate != "0/2h" or maybe(0.2):
                per = pick(("account", "account", "key", "user", "ip", "everyone"))
                meter = pick(("cost", "requests"))
                Limit.objects.create(rate=rate, per=per, meter=meter, shadow=maybe(0.1), **where)

    plans = [make_plan(slug=name, default_for=name) for name in ("anonymous", "users")]
    for plan in (*plans, paid := make_plan(slug="paid")):
        limits(2, plan=plan)
    for match in chance.sample(MATCHES, 3):
        terms = pick(({"cost": 2}, {"cost": 5}, {"exempt": True}, {"scopes": "read"}, {}))
        endpoint = Endpoint.objects.create(match=match, method=pick(("", "", "POST")), **terms)
        limits(0 if endpoint.exempt else pick((0, 1)), endpoint=endpoint, plan=pick((None, paid)))

    acme, hour = make_account(paid, suspended=maybe(0.1)), timezone.now() + timedelta(hours=1)
    if maybe(0.6):
        Override.objects.create(account=acme, percent=pick((50, 300)), reason="x", ends_at=hour)
    if maybe(0.5):
        Limit.objects.create(plan=paid, rate="1/year", overage=pick((0, 2, None)))
        Credit.objects.create(account=acme, units=pick((1, 3)))
    for name, terms in {
        "network": {"networks": "203.0.113.128/25"},
        "office": {"networks": "198.51.100.0/24", "action": "allow"},
        "agent": {"user_agents": "scraper"},
    }.items():
        if maybe(0.4):
            Rule.objects.create(name=name, **terms)
    if maybe(0.5):
        Ban.objects.create(kind="ban", subject="i203.0.113.7", label="x", expires_at=hour)
    Controls(scale_percent=pick((100, 100, 50)), failed_auth_per_address="1/hour").save()

    member, loner = (User.objects.create(username=name) for name in ("member", "loner"))
    Membership.objects.create(account=acme, user=member)
    kinds = ({}, {"scopes": "read", "user": member}, {"networks": "203.0.113.0/24"}, {})
    keyed = [keyed_client(acme, **fields) for fields in kinds]
    Limit.objects.create(key=keyed[0].key, rate="2/hour")
    keyed[-1].key.revoke()
    sessions = Client(), Client()
    for session, user in zip(sessions, (member, loner), strict=True):
        session.force_login(user)
    return [
        *((acme.subject, f"k{client.key.pk}", client) for client in keyed),
        (acme.subject, f"u{member.pk}", sessions[0]),
        (f"u{loner.pk}", "", sessions[1]),
        (None, "", Client()),
    ]


def foretold(page):
    """The status, the code, the message and the wait; or None for allowed."""
    verdict = words(part(page, "verdict"))
    if "would be allowed." in verdict:
        return None
    pattern = r"with a (\d+)(?:, and told to wait (.*?))?\. The client is told: “(.*?)” (\w+)"
    status, wait, message, code = re.search(pattern, verdict).groups()
    return int(status), code, message, wait


def happened(response):
    if response.status_code in (200, 404):
        return None
    error = response.json()["error"]
    wait = error["retry_after"] and words(wait_in_words(error["retry_after"]))
    return response.status_code, error["code"], error["message"], wait


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_verdict_is_that_of_a_real_request(admin_client, mount, clock, seed):
    mount(
        path("coded/", rate_limit("2/hour", per="ip")(view()), name="coded"),
        path("dear/", cost(3)(view())),
        path("free/", exempt(view())),
    )
    chance = random.Random(seed)
    senders, seen = make_policy(chance), set()

    for _ in range(CALLS):
        subject, sender, client = chance.choice(senders)
        url, method = chance.choice(URLS), chance.choice(("GET", "POST"))
        address, agent = chance.choice(ADDRESSES), chance.choice(("curl", "curl", "A Scraper/2"))
        subject = subject or f"i{address.replace('::7', '::/64')}"
        asked = {"sender": sender, "url": url, "method": method, "address": address, "agent": agent}

        said = foretold(admin_client.get(support(subject, "meters"), asked))

        response = client.generic(method, url, REMOTE_ADDR=address, HTTP_USER_AGENT=agent)
        assert said == happened(response), asked
        seen.add(said and said[1])
        clock.advance(chance.choice((0, 0, 0, 20)))
    assert len(seen) > 1
