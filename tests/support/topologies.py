"""Redis beyond one plain server: Sentinel, Cluster and TLS, on free loopback ports."""

import contextlib
import subprocess

from tests.support.servers import RedisServer, eventually, free_port

SLOTS = 16384


class Sentinels(contextlib.ExitStack):
    """A primary named `service`, its replica, and one Sentinel that fails over within seconds."""

    def __init__(self, service="mymaster"):
        super().__init__()
        self.service = service
        self.primary = self.enter_context(RedisServer("repl-diskless-sync-delay 0"))
        self.replica = self.enter_context(RedisServer(f"replicaof 127.0.0.1 {self.primary.port}"))
        eventually(lambda: self.replica.client.info()["master_link_status"] == "up")
        watch = (
            f"sentinel monitor {service} 127.0.0.1 {self.primary.port} 1",
            f"sentinel down-after-milliseconds {service} 1500",
            f"sentinel failover-timeout {service} 3000",
        )
        self.sentinel = self.enter_context(RedisServer(*watch, arguments=["--sentinel"]))
        eventually(self._sees_replica, within=20)

    def _sees_replica(self):
        replicas = self.sentinel.client.sentinel_slaves(self.service)
        return replicas and replicas[0]["master-link-status"] == "ok"

    def primary_port(self):
        return int(self.sentinel.client.sentinel_get_master_addr_by_name(self.service)[1])


class Cluster(contextlib.ExitStack):
    """Three primaries with a third of the slots each."""

    def __init__(self):
        super().__init__()
        config = ("cluster-enabled yes", "cluster-require-full-coverage no")
        self.nodes = [
            self.enter_context(RedisServer(*config, f"cluster-port {free_port()}"))
            for _ in range(3)
        ]
        for number, node in enumerate(self.nodes):
            slots = range(SLOTS * number // 3, SLOTS * (number + 1) // 3)
            _cluster(node, "ADDSLOTS", *slots)
            _cluster(node, "SET-CONFIG-EPOCH", number + 1)
        for node, other in zip(self.nodes, self.nodes[1:] + self.nodes[:1], strict=True):
            bus = other.client.config_get("cluster-port")["cluster-port"]
            _cluster(node, "MEET", "127.0.0.1", other.port, bus)
        self.url = self.nodes[0].url
        self.wait()

    def wait(self):
        """Until every node serves and knows of every slot."""

        def ready(node):
            info = _cluster(node, "INFO")
            return b"cluster_state:ok" in info and b"cluster_slots_ok:%d" % SLOTS in info

        eventually(lambda: all(map(ready, self.nodes)), within=30)

    def slot(self, subject):
        return _cluster(self.nodes[0], "KEYSLOT", subject)

    def owner(self, subject):
        slot = self.slot(subject)
        ranges = _cluster(self.nodes[0], "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextlib.contextmanager
    def moving(self, subject):
        """Move a subject's slot. In the block its keys have gone, but the slot has not yet."""
        slot, source = self.slot(subject), self.owner(subject)
        target = next(node for node in self.nodes if node is not source)
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", _cluster(target, "MYID"))
        if keys := _cluster(source, "GETKEYSINSLOT", slot, 1000):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        yield target
        for node in dict.fromkeys((target, source, *self.nodes)):
            _cluster(node, "SETSLOT", slot, "NODE", _cluster(target, "MYID"))


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


class TLSRedis(RedisServer):
    """Listens on `tls_url` too, with a self-signed `certificate` for 127.0.0.1."""

    def __init__(self, folder, *config):
        port = free_port()
        self.tls_url = f"rediss://127.0.0.1:{port}/0"
        self.certificate, key = str(folder / "redis.crt"), folder / "redis.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        command += " -days 1 -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
        arguments = [*command.split(), "-keyout", key, "-out", self.certificate]
        subprocess.run(arguments, check=True, capture_output=True)
        files = (f"tls-cert-file {self.certificate}", f"tls-key-file {key}")
        super().__init__(f"tls-port {port}", "tls-auth-clients no", *files, *config)


def has_tls(server):
    return bool(server.client.config_get("tls-port"))
