"""What a client sees of overage, credits and labels."""

import pytest
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.urls import path
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits import limiter, runtime
from ratelimits.models import Endpoint, Limit
from ratelimits.reporting import periodic
from tests.reporting.billing.books import go_to, grant, paid, spend, tokens
from tests.support.policy import make_plan, statuses


def told(account):
    headers = account.client.get("/api/lookup/").headers
    return headers.get("RateLimit-Credits"), headers.get("RateLimit-Overage")


def refusal(account):
    response = account.client.get("/api/lookup/")
    error = response.json()["error"]
    return response.status_code, error["code"], error["limit"], error["meter"], error["quota"]


def shown(account, *names):
    (limit,) = account.client.get("/limits/usage/").json()["limits"]
    return tuple(limit[name] for name in names)


def test_the_usage_view_shows_a_short_periods_own_amount(account_on, mount):
    mount()
    acme = account_on(tokens("310/month"))
    spend(acme, 1)
    acme.billing_day = 15
    acme.save()
    go_to(2, 2)
    spend(acme, 40)
    assert shown(acme, "amount", "used", "remaining") == (140, 40, 100)


@pytest.mark.parametrize(("rate", "overage", "debt"), [("1000/month", 50, 0), ("10/month", 55, 90)])
def test_the_usage_view_shows_overage_as_it_is_billed(account_on, mount, rate, overage, debt):
    mount()
    acme = account_on(tokens("100/month", overage=None))
    spend(acme, 150)
    acme.change_plan(make_plan(tokens(rate, overage=None), slug="next"))
    periodic.run()
    spend(acme, 5)
    assert shown(acme, "overage", "debt") == (overage, debt)
    periodic.run()
    assert acme.statement().lines["tokens"].overage == overage


@pytest.mark.parametrize("counting", ["exact", "leased"])
def test_headers_and_refusals_name_a_short_periods_own_amount(account_on, counting):
    acme = account_on("310/month")
    acme.plan.counting = counting
    acme.plan.save()
    limiter.admit(acme)
    acme.billing_day = 15
    acme.save()
    go_to(2, 2)
    answers = [acme.client.get("/api/lookup/") for _ in range(143)]
    assert {answer.headers["RateLimit-Limit"] for answer in answers} == {"140"}
    assert answers[-1].json()["error"]["message"] == "Limit of 140 requests/month exceeded."


def test_headers_count_credits_down_and_then_overage_up(account_on):
    acme = account_on({"rate": "1/month", "overage": 5}, "100/minute")
    assert told(acme) == (None, None)
    grant(acme, 2, meter="cost")
    assert [told(acme) for _ in range(4)] == [
        ("cost=1", None),
        ("cost=0", None),
        ("cost=0", "cost=1"),
        ("cost=0", "cost=2"),
    ]


def test_a_call_that_is_not_charged_leaves_the_headers_as_they_were(account_on, mount):
    mount(path("work/<int:status>/", lambda request, status: HttpResponse(status=status)))
    Endpoint.objects.create(match="/work/*", cost=3, charge="successes")
    acme = account_on({"rate": "2/month", "overage": 20})
    grant(acme, 5, meter="cost")

    def figures(status):
        headers = acme.client.get(f"/work/{status}/").headers
        return [headers.get(f"RateLimit-{name}") for name in ("Remaining", "Credits", "Overage")]

    assert figures(400) == ["7", "cost=5", None]
    for after in (["4", "cost=4", None], ["1", "cost=1", None], ["0", "cost=0", "cost=2"]):
        assert figures(200) == figures(400) == after


def test_a_batch_tells_of_the_credits_that_its_last_call_left(account_on, mount):
    class Item(APIView):
        def get(self, request):
            return Response()

    def batch(request):
        return HttpResponse([Item.as_view()(request).status_code for _ in range(3)])

    mount(path("batch/", batch))
    acme = account_on("0/month")
    grant(acme, 10, meter="cost")
    headers = acme.client.get("/batch/").headers
    assert (headers["RateLimit-Remaining"], headers["RateLimit-Credits"]) == ("7", "cost=7")


def test_headers_speak_of_every_meter(account_on):
    acme = account_on({"rate": "0/month", "overage": None}, tokens(overage=None))
    spend(acme, 1834)
    assert told(acme) == (None, "cost=1, tokens=834")


def test_a_shadow_limit_is_in_no_header_and_bills_nothing(account_on):
    acme = account_on(tokens(overage=None, shadow=True), "10/day")
    spend(acme, 1200)
    assert (told(acme), paid(acme.statement())) == ((None, None), (1200, 1200, 0, 0))


def test_the_usage_page_shows_both(account_on, mount):
    mount()
    acme = account_on(tokens(overage=500), tokens("50/day", label="large"))
    spend(acme, 1200)
    grant(acme, 300)
    page = acme.client.get("/limits/usage/").json()
    month, day = page["limits"]
    assert (month["overage"], month["max_overage"], month["debt"]) == (200, 500, 0)
    assert "then up to 500 as overage" in month["description"]
    assert (day["label"], day["used"], page["credits"]) == ("large", 0, {"tokens": 300})


def test_a_refusal_names_its_limit(account_on):
    fast = account_on("1/minute", slug="fast")
    statuses(fast.client, 1)
    assert refusal(fast) == (429, "rate_limit_exceeded", "1/minute", "cost", False)
    acme = account_on(tokens(overage=500))
    spend(acme, 1499)
    assert statuses(acme.client, 1) == [200]
    spend(acme, 1)
    assert refusal(acme) == (429, "rate_limit_exceeded", "1000/month", "tokens", True)


def test_a_prepaid_plan_that_has_run_out_is_told_to_buy_more(account_on):
    acme = account_on("0/month")
    grant(acme, 2, meter="cost")
    assert statuses(acme.client, 3) == [200, 200, 429]
    periodic.run()
    runtime.reset()
    assert refusal(acme) == (429, "rate_limit_exceeded", "0/month", "cost", True)
    assert told(acme) == ("cost=0", None)


def test_a_limit_on_a_label_refuses_that_label_alone(account_on):
    acme = account_on(tokens("100/day", label='large "2"\u00e9'), tokens("1000/day"))
    spend(acme, 100, 'large "2"\u00e9')
    with pytest.raises(limiter.Refused, match="100 tokens/day") as raised:
        limiter.reserve(acme, 1, meter="tokens", label='large "2"\u00e9')
    assert raised.value.refusal.exceeded == ("100/day", "tokens", True)
    limiter.reserve(acme, 500, meter="tokens", label="small").settle(500)
    assert '"day-tokens-large-2e";q=100' in acme.client.get("/api/lookup/")["RateLimit-Policy"]
    assert [entry.used for entry in acme.usage()] == [100, 600]


def test_a_repeated_charge_is_billed_once(account_on):
    acme = account_on(tokens(overage=None))
    grant(acme, 100)
    for _ in range(3):
        limiter.charge(acme, 1150, meter="tokens", idempotency_key="job-1")
    assert paid(acme.statement()) == (1150, 1000, 100, 50)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rate": "5/minute", "overage": 5}, "needs a quota"),
        ({"rate": "5/day", "overage": None, "per": "ip"}, "needs a quota"),
        ({"rate": "5/day", "overage": 5, "algorithm": "leaky_bucket"}, "no period to count"),
        ({"rate": "5/day", "overage": -1}, "overage"),
        ({"rate": "5/day", "overage": 10**13}, "overage"),
        ({"rate": "5/day", "label": "large"}, "needs a meter"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(db, fields, words):
    with pytest.raises(ValidationError, match=words):
        Limit.objects.create(plan=make_plan(), **fields)
