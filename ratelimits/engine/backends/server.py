"""The Redis host: runs commands, and knows which servers are down. Redis errors end here."""

import functools
import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis import exceptions as errors

from ratelimits.engine import clock, io
from ratelimits.engine.backends.location import Location
from ratelimits.engine.backends.node import Node
from ratelimits.engine.backends.topology import Topology

logger = logging.getLogger("ratelimits")
pack: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command
_ASKING = pack((b"ASKING",))
_TRIES = 5
_KEEP_IDLE_FOR = 60.0
_CLUSTER_ERRORS: dict[str, Callable[[str], errors.ResponseError]] = {
    "ASK": errors.AskError,
    "CROSSSLOT": errors.ClusterCrossSlotError,
    "MOVED": errors.MovedError,
    "TRYAGAIN": errors.TryAgainError,
}

# Proves that the node takes writes, and counts the processes that have said so lately.
_BEAT = """
local now = redis.call('TIME')[1]
redis.call('SET', KEYS[2], 1, 'PX', 5000)
if ARGV[2] == '1' then redis.call('ZADD', KEYS[1], now, ARGV[1]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 4)
redis.call('PEXPIRE', KEYS[1], 5000)
return redis.call('ZCARD', KEYS[1])
"""


class Unavailable(Exception):
    """Redis did not do it. Or, if `maybe_ran`, it did not answer in time and may yet do it."""

    def __init__(self, reason: str, maybe_ran: bool = False) -> None:
        super().__init__(reason)
        self.maybe_ran = maybe_ran


class CrossSlot(Unavailable):
    """Redis turns out to be clustered, so keys with different hash tags need a call each."""


def answer_to(cancelled: BaseException) -> Any:
    """What came of the command that a cancelled task was waiting for: a reply, or Unavailable."""
    reply = getattr(cancelled, "reply", None)
    if isinstance(reply, Exception):
        return Unavailable(str(reply), isinstance(reply, errors.TimeoutError))
    return reply


@functools.cache
def _sha(source: str) -> bytes:
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()


def evalsha(source: str, keys: Sequence[str], *args: Any) -> bytes:
    return pack((b"EVALSHA", _sha(source), len(keys), *keys, *args))


def _with_source(command: bytes, source: str) -> bytes:
    """The same call as an EVAL. The first line of a packed command only counts its arguments."""
    named, whole = pack((b"EVALSHA", _sha(source))), pack((b"EVAL", source))
    return command.replace(named.partition(b"\n")[2], whole.partition(b"\n")[2], 1)


class Server:
    def __init__(self, location: Location, timeout: float, cluster: bool) -> None:
        self.cluster = cluster
        self.sharded = cluster  # by that setting, or since Redis has answered as a Cluster does
        self.reason = ""  # of the latest failure
        self.failures = 0
        self.down_since: float | None = None
        self.back_at = 0.0  # when its last outage ended, by `clock`
        self._location, self._topology = location, Topology(location, timeout)
        self._routed = cluster  # False too behind a proxy that does the routing
        self._redirected_to: set[Node] = set()  # since the last beat
        self._located = not (cluster or location.sentinels)
        self._locating = threading.Lock()
        self._counts: deque[int] = deque(maxlen=5)
        self._logged = float("-inf")

    @property
    def processes(self) -> int | None:
        """How many processes were deciding lately, if Redis has ever said."""
        return max(self._counts, default=None)

    @property
    def tags(self) -> list[str]:
        """A hash tag on each node of a mapped Cluster, or else just one."""
        self._locate_once()
        return list(self._topology.tags.values()) or ["rl"]

    async def call(self, aio: bool, key: str, command: bytes, source: str = "") -> Any:
        """Run a packed command on the node that owns `key`. `source` is the script it names."""
        if not self._located:
            await io.blocking(aio, self._locate_once)
        node, asking, tries = self._topology.owner(key), False, _TRIES
        while tries:  # a command goes again only when Redis has said that it did not run
            if node is None or node.down:
                raise Unavailable(self.reason)
            packed, replies = (_ASKING + command, 2) if asking else (command, 1)
            try:
                reply = await node.asend(packed, replies) if aio else node.send(packed, replies)
            except errors.RedisError as error:
                reply = error
            if not isinstance(reply, Exception):
                return reply
            reply, tries = _classified(reply), tries - 1
            if isinstance(reply, errors.NoScriptError):
                command = _with_source(command, source)
            elif isinstance(reply, errors.AskError):
                node, asking = self._follow(reply), not isinstance(reply, errors.MovedError)
            elif isinstance(reply, errors.ClusterCrossSlotError):
                self.sharded = True
                raise CrossSlot(str(reply))
            else:  # an error reply comes fast and may be about one key, so the node stays in use
                usable = isinstance(reply, errors.ResponseError) and not isinstance(
                    reply, errors.ReadOnlyError
                )
                raise self._failed(None if usable else node, reply)
        raise self._failed(None, errors.RedisError("Redis Cluster keeps redirecting."))

    def _follow(self, redirect: errors.AskError) -> Node:
        self.sharded = self._routed = True
        node = self._topology.node(redirect.host, redirect.port)
        self._redirected_to.add(node)
        return node

    def _failed(self, node: Node | None, error: BaseException) -> Unavailable:
        cause = error.__cause__ if error.__cause__ and not error.args else error
        self.reason = f"{type(cause).__name__}: {cause}"
        self.failures += 1
        if node:
            node.down = True
            node.close()
            self.down_since = self.down_since or time.time()
        if time.monotonic() - self._logged > 60:
            self._logged = time.monotonic()
            logger.warning("Redis failed, so limits are not shared for now. %s", self.reason)
        return Unavailable(self.reason, isinstance(error, errors.TimeoutError))

    def beat(self, name: str, deciding: bool) -> None:
        """Follow failovers, try a write on every node in use, and count the live processes."""
        redirected_to, self._redirected_to = self._redirected_to, set()
        if self._location.sentinels or redirected_to or self.down_since or not self._located:
            self._locate()
        topology = self._topology
        others = redirected_to if topology.tags else filter(None, (topology.main, *redirected_to))
        tags = dict.fromkeys(others, "rl") | topology.tags
        counts = [self._probe(node, tag, name, deciding) for node, tag in tags.items()]
        if any(counts):
            self._counts.append(max(counts))
        for node in set(topology.nodes.values()) - tags.keys():
            node.down = False  # should it come into use again, it starts afresh
            node.close()
        if self.down_since and tags and not any(node.down for node in tags):
            self.down_since, self._logged = None, float("-inf")
            self.back_at = clock.now()
            logger.warning("Redis is back, and limits are shared again.")

    def _probe(self, node: Node, tag: str, name: str, deciding: bool) -> int:
        """The node's count of processes, or 0 if it gave none."""
        key = f"{self._location.prefix}{{{tag}}}"
        command = (b"EVAL", _BEAT, 2, f"{key}:live", f"{key}:probe", name, int(deciding))
        try:
            reply = _classified(node.send(pack(command)))
        except errors.RedisError as error:
            reply = error
        if isinstance(
            reply, errors.AskError
        ):  # a node that hands the slot to another is in good health
            self._follow(reply)
        elif isinstance(reply, Exception) and not isinstance(reply, errors.TryAgainError):
            self._failed(node, reply)
            return 0
        node.down = False
        node.trim(_KEEP_IDLE_FOR)
        return max(reply, 1) if isinstance(reply, int) else 0

    def close(self) -> None:
        self._topology.close()

    def _locate_once(self) -> None:
        with self._locating:
            if not self._located:
                self._locate()

    def _locate(self) -> None:
        """While this fails, the nodes that are already known go on serving."""
        try:
            if self._location.sentinels:
                self._topology.ask_sentinels()
            elif self._routed:
                self._topology.map_slots()
        except Exception as error:  # a credential_provider may raise anything
            if not self._topology.main:
                self._failed(None, error)
                self.down_since = self.down_since or time.time()
        self._located = True


def _classified(reply: Any) -> Any:
    """Older versions of redis-py, and some proxies, give a Cluster's errors as plain ones."""
    if type(reply) is errors.ResponseError:
        code, _, rest = str(reply).partition(" ")
        if code in _CLUSTER_ERRORS:
            return _CLUSTER_ERRORS[code](rest)
    return reply
