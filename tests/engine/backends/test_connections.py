"""Every way of reaching Redis, from sync and async code, and no connection left behind."""

import asyncio
import re
import shutil
import socket
import threading
from pathlib import Path

import pytest
import redis
from asgiref.sync import async_to_sync
from django.core import checks

import ratelimits
from ratelimits import limiter, runtime
from ratelimits.engine.backends.server import Unavailable, evalsha
from ratelimits.engine.store import store
from ratelimits.reporting import health, periodic
from tests.support.docs import example
from tests.support.policy import keyed_client, make_account, make_plan, statuses
from tests.support.servers import RedisServer, eventually
from tests.support.topologies import TLSRedis, has_tls

DJANGO = "django.core.cache.backends.redis.RedisCache"
PROVIDER = redis.UsernamePasswordCredentialProvider(password="p@ss")
pytestmark = pytest.mark.usefixtures("redis_server")


def counts():
    """Whether a sync and an async call both reach Redis, and share a count there."""
    made = [limiter.hit("a", "5/hour"), asyncio.run(limiter.ahit("a", "5/hour"))]
    return [(d.degraded, d.remaining) for d in made] == [(False, 4), (False, 3)]


@pytest.fixture
def tls(redis_server, tmp_path):
    if not (has_tls(redis_server) and shutil.which("openssl")):
        pytest.skip("needs openssl, and a Redis built with TLS")
    with TLSRedis(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    "alias",
    [
        {"LOCATION": "redis://:p%40ss@{at}/3"},
        {"LOCATION": "redis://{at}/3", "OPTIONS": {"PASSWORD": "p@ss"}},
        {
            "LOCATION": "redis://{at}?db=3",
            "OPTIONS": {"CONNECTION_POOL_KWARGS": {"password": "p@ss"}},
        },
        {"LOCATION": "redis://:p%40ss@{at}/3,redis://{at}/4", "OPTIONS": {"SOCKET_TIMEOUT": 60}},
        {
            "LOCATION": "redis://{at}/3",
            "OPTIONS": {"CONNECTION_POOL_KWARGS": {"credential_provider": PROVIDER}},
        },
        {"LOCATION": "unix://:p%40ss@{socket}?db=3"},
        {"BACKEND": DJANGO, "LOCATION": "redis://{at}", "OPTIONS": {"password": "p@ss", "db": "3"}},
    ],
)  # fmt: skip
def test_passwords_databases_and_sockets(configure, alias):
    with RedisServer("requirepass p@ss", "unixsocket redis.sock") as server:
        where = {"at": f"127.0.0.1:{server.port}", "socket": server.folder / "redis.sock"}
        url = alias["LOCATION"].format(**where)
        configure(url, alias | {"LOCATION": url})
        assert counts()
        with redis.Redis("127.0.0.1", server.port, db=3, password="p@ss") as client:
            assert client.keys() == [b"rl:{xa}"]


def test_a_sentinel_may_have_a_password_of_its_own(configure, redis_server):
    watch = f"sentinel monitor shop 127.0.0.1 {redis_server.port} 1"
    with RedisServer(watch, "requirepass own", arguments=["--sentinel"]) as sentinel:
        options = {
            "SENTINELS": [("127.0.0.1", sentinel.port)],
            "SENTINEL_KWARGS": {"password": "own"},
        }
        configure("redis://shop/0", {"OPTIONS": options})
        assert counts()


def test_a_wrong_password_is_an_outage_that_names_its_cause(configure):
    with RedisServer("requirepass right") as server:
        configure(server.url, {"OPTIONS": {"PASSWORD": "hunter2"}})
        assert limiter.hit("a", "5/hour").degraded
        assert "AuthenticationError" in store().server.reason
        assert "hunter2" not in store().server.reason


def test_a_certificate_is_verified_unless_the_alias_says_not_to(configure, tls):
    configure(tls.tls_url)
    assert not counts()
    assert "certificate" in store().server.reason
    configure(tls.tls_url, {"BACKEND": DJANGO, "OPTIONS": {"ssl_cert_reqs": None}})
    assert counts()


def test_ssl_true_turns_tls_on(configure, tls):
    options = {"SSL": True, "CONNECTION_POOL_KWARGS": {"ssl_ca_certs": tls.certificate}}
    configure(tls.tls_url.replace("rediss:", "redis:"), {"OPTIONS": options})
    assert counts()


def test_ocsp_options_hold_for_async_code_too(configure, tls):
    options = {"ssl_ca_certs": tls.certificate, "ssl_validate_ocsp": False}
    configure(tls.tls_url, {"BACKEND": DJANGO, "OPTIONS": options})
    assert counts()
    configure(tls.tls_url, {"BACKEND": DJANGO, "OPTIONS": options | {"ssl_validate_ocsp": True}})
    assert asyncio.run(limiter.ahit("a", "5/hour")).degraded  # nothing vouches for the certificate
    assert "TypeError" not in store().server.reason


def test_a_mistyped_tls_option_is_an_outage_that_names_it(configure, tls):
    configure(tls.tls_url, {"BACKEND": DJANGO, "OPTIONS": {"ssl_ca_cert": tls.certificate}})
    assert asyncio.run(limiter.ahit("a", "5/hour")).degraded
    assert "ssl_ca_cert" in store().server.reason


def test_a_call_that_timed_out_while_logging_in_is_known_not_to_have_run(own_redis, configure):
    configure(own_redis.url.replace("/0", "/1"))
    own_redis.freeze()
    with pytest.raises(Unavailable) as failure:
        asyncio.run(store().server.call(True, "a", evalsha("return 1", ["a"])))
    assert not failure.value.maybe_ran


class Pool(redis.ConnectionPool):
    pass


@pytest.mark.parametrize(
    ("alias", "named"),
    [
        ({"OPTIONS": {"CONNECTION_POOL_CLASS": f"{__name__}.Pool"}}, True),
        ({"BACKEND": DJANGO, "OPTIONS": {"pool_class": Pool}}, True),
        ({"OPTIONS": {"CONNECTION_POOL_CLASS": "redis.BlockingConnectionPool"}}, False),
    ],
)
def test_a_check_names_a_pool_class_of_the_sites_own(configure, redis_server, alias, named):
    configure(redis_server.url, alias)
    messages = [m.msg for m in checks.run_checks(tags=["ratelimits"]) if m.id == "ratelimits.W020"]
    assert [f"{__name__}.Pool" in message for message in messages] == [True] * named


class Vault(redis.CredentialProvider):
    sealed = True

    def get_credentials(self):
        if self.sealed:
            raise KeyError("the vault is sealed")
        return ("p@ss",)


@pytest.mark.parametrize("hit", [limiter.hit, async_to_sync(limiter.ahit)], ids=["sync", "async"])
def test_a_credential_provider_that_raises_is_an_outage_like_any_other(configure, hit):
    vault = Vault()
    with RedisServer("requirepass p@ss") as server:
        options = {"CONNECTION_POOL_KWARGS": {"credential_provider": vault}}
        configure(server.url, {"OPTIONS": options})
        made = [hit("a", "1/hour") for _ in range(2)]
        assert [(d.allowed, d.degraded) for d in made] == [(True, True), (False, True)]
        assert "the vault is sealed" in store().server.reason
        vault.sealed = False
        store().server.beat("me", True)
        assert not hit("b", "1/hour").degraded


def acl():
    return example("production", "An ACL user", "text").split()


def use_everything():
    algorithms = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]
    limits = [{"rate": "2/hour", "algorithm": algorithm} for algorithm in algorithms]
    client = keyed_client(make_account(make_plan(*limits, "100/day", "1 concurrent")))
    assert counts()
    assert statuses(client, 3) == [200, 200, 429]
    limiter.reset("a")
    periodic.run()
    assert health.report()[0].ok


def test_the_documented_acl_user_over_tls(db, configure, tls):
    tls.client.execute_command(*acl())
    settings = {"CACHES": {}}
    exec(example("production", "TLS and a password"), settings)
    alias = settings["CACHES"]["limits"]
    alias["LOCATION"] = alias["LOCATION"].replace("redis.internal:6380", tls.tls_url[9:-2])
    alias["OPTIONS"]["CONNECTION_POOL_KWARGS"]["ssl_ca_certs"] = tls.certificate
    configure(alias["LOCATION"], alias)
    use_everything()
    assert tls.client.acl_log() == []
    assert "limiter" in {client["user"] for client in tls.client.client_list()}


def test_the_documented_acl_has_every_command_in_the_source():
    files = [f for f in Path(ratelimits.__file__).parent.rglob("*") if f.suffix in (".py", ".lua")]
    call = re.compile(r"""\b(?:p?call|queue|command)\(\s*['"]([A-Z]+)['"]""")
    sent = {f"+{name.lower()}" for file in files for name in call.findall(file.read_text())}
    assert {"+zadd", "+lrange"} <= sent
    assert sent - set(acl()) == set()


@pytest.mark.parametrize("prefixes", [("shop", "blog"), ("shop", ""), ("{shop}", "{blog}")])
def test_two_sites_on_one_redis_do_not_mix(db, configure, redis_server, prefixes):
    client = keyed_client(make_account(make_plan("2/hour")))
    owned = []
    for prefix in prefixes:
        before = set(redis_server.client.keys())
        configure(redis_server.url, {"KEY_PREFIX": prefix})
        assert statuses(client, 3) == [200, 200, 429]
        store().server.beat(prefix, True)
        assert store().processes == 1
        runtime.reset()
        owned.append(set(redis_server.client.keys()) - before)
    assert owned[0]
    assert all(b"shop" in key for key in owned[0])
    assert not any(b"shop" in key for key in owned[1])


def connections(server):
    return server.client.info("clients")["connected_clients"] - 1


def test_short_lived_threads_leave_no_connections(own_redis):
    for _ in range(200):
        thread = threading.Thread(target=limiter.hit, args=("a", "1000/hour"))
        thread.start()
        thread.join()
    assert limiter.peek("a", "1000/hour").remaining == 800
    assert connections(own_redis) == 1
    runtime.reset()
    eventually(lambda: connections(own_redis) == 0)


def test_short_lived_event_loops_leave_no_connections(own_redis, configure):
    configure(TIMEOUT=5)

    async def burst():
        return await asyncio.gather(*(limiter.ahit("a", "1000/hour") for _ in range(5)))

    for _ in range(40):
        assert all(asyncio.run(burst()))
    eventually(lambda: connections(own_redis) == 0)
    assert limiter.peek("a", "1000/hour").remaining == 800


def test_a_crowd_of_tasks_shares_few_connections_and_one_timeout(own_redis, configure):
    configure(TIMEOUT=1)

    async def crowd():
        return await asyncio.gather(*(limiter.ahit("a", "9000/hour") for _ in range(500)))

    async def main():
        assert not any(decision.degraded for decision in await crowd())
        assert connections(own_redis) <= 32
        own_redis.freeze()
        async with asyncio.timeout(4):  # not one timeout for each connection's worth
            assert all(decision.allowed and decision.degraded for decision in await crowd())

    asyncio.run(main())


def test_a_cancelled_task_disturbs_no_other(own_redis, configure):
    configure(TIMEOUT=5)

    async def main():
        await limiter.ahit("warm", "1/hour")
        own_redis.freeze()
        tasks = [asyncio.create_task(limiter.ahit(n, f"{n + 1}/hour")) for n in range(9)]
        await asyncio.sleep(0)  # each is now waiting for its reply
        for task in tasks[::2]:
            task.cancel()
        own_redis.thaw()
        return await asyncio.gather(*tasks[1::2])

    assert [(d.degraded, d.remaining) for d in asyncio.run(main())] == [
        (False, n) for n in (1, 3, 5, 7)
    ]


def test_a_connection_that_redis_closed_while_idle_costs_no_decision(own_redis, monkeypatch):
    monkeypatch.setattr("ratelimits.engine.backends.node._TRUSTED_FOR", 0)

    async def main():
        for left in (8, 6):
            assert limiter.hit("a", "10/hour").remaining == left + 1
            assert (await limiter.ahit("a", "10/hour")).remaining == left
            assert own_redis.client.client_kill_filter(_type="normal", skipme=True) == 2
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=10)

    asyncio.run(main())
    assert store().server.reason == ""


def test_an_event_loop_leaves_a_demoted_primary(own_redis, configure, monkeypatch):
    """The name in LOCATION moves to the new primary, as it does on a managed Redis."""
    primary, resolve = own_redis, socket.getaddrinfo

    def look_up(host, port, *rest):
        return resolve("127.0.0.1", primary.port if host == "localhost" else port, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    configure(own_redis.url.replace("127.0.0.1", "localhost"), TIMEOUT=5)

    async def main():
        nonlocal primary
        assert not (await limiter.ahit("a", "9/hour")).degraded
        own_redis.client.replicaof("127.0.0.1", successor.port)
        primary = successor
        assert (await limiter.ahit("a", "9/hour")).degraded
        await asyncio.to_thread(store().server.beat, "me", True)
        assert not (await limiter.ahit("b", "9/hour")).degraded

    with RedisServer() as successor:
        asyncio.run(main())
        assert successor.client.exists("rl:{xb}")
