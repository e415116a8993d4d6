"""Which header is read, and the ceilings over addresses that are cheap to come by."""

import pytest

from ratelimits.http.callers.addresses import client_address
from ratelimits.models import Controls, Endpoint, Limit, Refusal, Rule, Span
from ratelimits.reporting import health, periodic
from ratelimits.reporting.usage.tallies import tallies
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = pytest.mark.django_db
GATEWAY = {"HTTP_X_FORWARDED_FOR": "10.0.0.5", "HTTP_FORWARDED": "by=3.3.3.3;for=203.0.113.7"}


def advice():
    return " ".join(finding.text for finding in health.report() if finding.name == "Proxy")


def through(proxy, forwarded):
    return {"REMOTE_ADDR": proxy, "HTTP_X_FORWARDED_FOR": forwarded}


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("X-Real-IP", "203.0.113.7"),
        ("cf-connecting-ip", "203.0.113.7"),
        ("Forwarded", 'for=1.1.1.1, For="203.0.113.7:80";proto=https'),
    ],
)
def test_only_the_header_that_is_named_is_read(header, value, configure, rf):
    configure(TRUSTED_PROXIES=["10.0.0.0/8"], ADDRESS_HEADER=header)
    forged = through("10.0.0.1", "198.51.100.9")
    assert client_address(rf.get("/", headers={header: value}, **forged).META).text == "203.0.113.7"
    assert advice() == ""
    assert client_address(forged).text == "10.0.0.1"


@pytest.mark.parametrize("trusted", [1, ["10.0.0.0/8"], []])
@pytest.mark.parametrize(
    ("sent", "header"), [({"HTTP_X_REAL_IP": "203.0.113.7"}, "X-Real-IP"), (GATEWAY, "Forwarded")]
)
def test_a_proxy_that_writes_another_header_earns_no_allow_rule(
    trusted, sent, header, configure, client
):
    configure(TRUSTED_PROXIES=trusted)
    make_plan("1/minute", default_for="anonymous")
    Rule.objects.create(name="Internal", action="allow", networks="10.0.0.0/8")
    assert statuses(client, 2, REMOTE_ADDR="10.0.0.1", **sent) == [200, 429]
    assert f'"ADDRESS_HEADER"] to "{header}"' in advice() or not trusted
    assert "TRUSTED_PROXIES" in advice()


def test_an_internal_service_earns_its_allow_rule_but_not_for_others(configure, client):
    configure(TRUSTED_PROXIES=["10.0.0.0/24"])
    make_plan("1/minute", default_for="anonymous")
    Rule.objects.create(name="Internal", action="allow", networks="10.0.0.0/8")
    own = through("10.0.0.1", "10.9.9.9") | {"HTTP_X_REAL_IP": "10.9.9.9"}
    assert statuses(client, 2, **own) == statuses(client, 2, REMOTE_ADDR="10.0.0.1") == [200, 200]
    assert advice() == ""
    assert statuses(client, 2, **through("10.0.0.1", "203.0.113.7, 10.9.9.9")) == [200, 429]


@pytest.mark.parametrize(
    ("proxy", "after"), [("10.0.0.1", ""), ("172.64.0.9", ""), ("10.0.0.1", ", 172.64.0.9")]
)
def test_behind_an_untrusted_proxy_strangers_are_counted_apart(proxy, after, client, caplog):
    make_plan("2/minute", default_for="anonymous")
    Rule.objects.create(name="Ours", action="allow", networks=f"{proxy}/8\n203.0.113.0/24")
    for stranger in ("203.0.113.7", "203.0.113.8"):
        assert statuses(client, 3, **through(proxy, stranger + after)) == [200, 200, 429]
    assert caplog.text.count("TRUSTED_PROXIES") == 1
    assert f'["{proxy}"]' in advice()


def test_a_forger_gains_a_hundred_budgets_and_spends_no_strangers(client, clock):
    make_plan("1/minute", default_for="anonymous")
    got = [client.get("/plain/", **through("10.0.0.1", f"203.0.113.{n}")) for n in range(105)]
    assert [response.status_code for response in got] == [200] * 100 + [429] * 5
    assert statuses(client, 1, REMOTE_ADDR="203.0.113.1") == [200]


@pytest.mark.parametrize("proxy", ["10.0.0.1", "172.64.0.9"])
def test_a_forger_gains_twenty_budgets_of_bad_keys(proxy, client):
    Controls(failed_auth_per_address="1/hour").save()
    forged = (through(proxy, f"203.0.113.{n}") for n in range(25))
    got = [client.get("/plain/", HTTP_X_API_KEY="rl_wrong", **meta).status_code for meta in forged]
    assert got == [401] * 20 + [429] * 5


@pytest.mark.parametrize("blocked", ["10.0.0.1", "203.0.113.7"])
def test_a_block_holds_on_either_side_of_an_untrusted_proxy(blocked, client):
    Rule.objects.create(name="Out", networks=blocked)
    assert statuses(client, 1, **through("10.0.0.1", "203.0.113.7")) == [403]


def from_one_site(client, count, path="/plain/"):
    addresses = (f"2001:db8:1:{n:x}::1" for n in range(count))
    return [client.get(path, REMOTE_ADDR=address).status_code for address in addresses]


@pytest.mark.parametrize("limit", ["1/day", {"rate": "1/minute", "burst": 1}])
def test_one_ipv6_site_gets_fifty_budgets(limit, client, host, clock):
    make_plan(limit, default_for="anonymous")
    first = client.get("/plain/", REMOTE_ADDR="2001:db8:2::1")
    assert (first["RateLimit-Limit"], first["RateLimit-Policy"].count("q=")) == ("1", 1)
    assert statuses(client, 9, REMOTE_ADDR="2001:db8:1::1").count(200) == 1  # refusals spend none
    assert from_one_site(client, 55) == [429] + [200] * 49 + [429] * 5
    assert statuses(client, 1, REMOTE_ADDR="2001:db8:2:1::1") == [200]


def test_history_names_the_ceiling_that_refused(client):
    make_plan("1/day", default_for="anonymous")
    from_one_site(client, 52)
    tallies().flush()
    periodic.run()
    refusals = Refusal.objects.filter(span=Span.DAY)
    assert {row.limit for row in refusals} == {"50/day, per IPv6 /48"}
    assert sum(row.count for row in refusals) == 2


def test_a_ceiling_is_only_over_the_limits_that_go_by_address(clock):
    client = keyed_client(make_account(make_plan("1000/minute")))
    Limit.objects.create(endpoint=Endpoint.objects.create(match="plain"), rate="1/hour", per="ip")
    assert from_one_site(client, 52) == [200] * 50 + [429] * 2
    assert from_one_site(client, 52, "/api/lookup/") == [200] * 52


def test_ceilings_take_no_round_trip_of_their_own(client, redis_server):
    make_plan("5/minute", default_for="anonymous")

    def scripts():
        return redis_server.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    statuses(client, 2, REMOTE_ADDR="203.0.113.7")
    assert redis_server.client.keys("*{[wp]*") == []
    before = scripts()
    assert statuses(client, 1, **through("10.0.0.1", "2001:db8::1")) == [200]
    assert (scripts() - before, len(redis_server.client.keys("*{[wp]*"))) == (1, 2)


@pytest.mark.parametrize("trusted", [[], 1, ["35.191.0.0/16"]])
def test_googles_load_balancer_is_noticed_and_its_clients_counted_apart(trusted, configure, client):
    configure(TRUSTED_PROXIES=trusted)
    make_plan("1/minute", default_for="anonymous")
    for stranger in ("203.0.113.7", "203.0.113.8"):
        assert statuses(client, 2, **through("35.191.2.3", f"{stranger},34.1.2.3")) == [200, 429]
    assert ("34.1.2.3" if trusted else "35.191.2.3") in advice()


def test_any_load_balancer_that_is_taken_for_the_client_is_noticed(configure):
    configure(TRUSTED_PROXIES=1)
    for n in range(20):
        client_address(through("169.254.1.1", f"203.0.113.{n}, 198.51.100.{n % 2}"))
    assert advice() == ""
    for n in range(20):
        client_address(through("169.254.1.1", f"203.0.113.{n},34.1.2.3"))
    assert "34.1.2.3" in advice()
    configure(TRUSTED_PROXIES=2)
    assert advice() == ""


@pytest.mark.parametrize(("forged", "port"), [("198.51.100.9", 0), ("198.51.100.9:80", 80)])
def test_a_peer_that_uvicorn_took_from_a_header_that_is_not_read_counts_for_nothing(
    forged, port, configure
):
    configure(TRUSTED_PROXIES=["127.0.0.1"], ADDRESS_HEADER="X-Real-IP")
    meta = through("198.51.100.9", forged) | {"REMOTE_PORT": port, "HTTP_X_REAL_IP": "203.0.113.7"}
    assert client_address(meta).text == "203.0.113.7"


@pytest.mark.parametrize("trusted", [[], ["10.0.0.0/8"]])
@pytest.mark.parametrize(
    ("claim", "port"),
    [("192.0.2.{}:80", 80), ("192.0.2.{}:0", 0), ("[192.0.2.{}]:080", 80), ("192.0.2.{}", 443)],
)
def test_a_server_that_believes_every_proxy_lets_no_client_pick_its_address(
    claim, port, trusted, configure
):
    """uvicorn with --forwarded-allow-ips='*' takes the first entry, as Daphne does."""
    configure(TRUSTED_PROXIES=trusted)
    sent = [through(f"192.0.2.{n}", f"{claim.format(n)}, 203.0.113.7") for n in (1, 2)]
    one, other = (client_address(meta | {"REMOTE_PORT": port}) for meta in sent)
    assert one == other._replace(suspects=one.suspects)
    assert one.text == "203.0.113.7"


def test_a_direct_client_that_names_itself_escapes_no_block(client, configure):
    configure(TRUSTED_PROXIES=["10.0.0.0/8"])
    Rule.objects.create(name="Out", networks="203.0.113.7")
    Rule.objects.create(name="In", action="allow", networks="192.0.2.1")
    sent = through("203.0.113.7", "203.0.113.7:5000, 192.0.2.1")
    assert statuses(client, 1, REMOTE_PORT=5000, **sent) == [403]


def test_a_proxy_may_write_its_clients_port(configure):
    configure(TRUSTED_PROXIES=["10.0.0.0/8"])
    meta = through("203.0.113.7", "192.0.2.1, 203.0.113.7:5000, 10.0.0.2:80")
    assert client_address(meta | {"REMOTE_PORT": 5000}).subject == "i203.0.113.7"


@pytest.mark.parametrize(("trusted", "verified"), [([], False), (0, True)])
def test_the_servers_word_for_the_client_is_taken_only_if_the_site_says_so(
    trusted, verified, configure
):
    configure(TRUSTED_PROXIES=trusted)
    address = client_address(through("10.9.9.9", "10.9.9.9") | {"REMOTE_PORT": 0})
    assert (address.text, address.number is not None) == ("10.9.9.9", verified)
