"""Signs that Redis has lost counts: it was emptied or rolled back, or it evicts keys."""

import secrets
from typing import NamedTuple

from ratelimits.engine.store import Store

_KEPT_MS = 600_000

_COUNT = """
local count = redis.call('INCRBY', KEYS[1], 1)
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return count
"""

# One line of INFO, or nothing where the Redis user may not ask.
_INFO = """
local text = redis.pcall('INFO', ARGV[1])
return type(text) == 'string' and string.match(text, '\\n' .. ARGV[2] .. ':(%S*)') or ''
"""


class Signs(NamedTuple):
    lost: bool
    evicted: bool


class Watch:
    """Counts up in a key of its own on each node. A count that does not go up was lost."""

    def __init__(self, store: Store) -> None:
        self._store, self._name = store, f"watch:{secrets.token_hex(8)}"
        self._counts: dict[str, int] = {}
        self._evicted: int | None = None

    def look(self) -> Signs:
        """What has happened since the last look. Raises Unavailable."""
        keys = [self._store.key(self._name, tag) for tag in _tags(self._store)]
        counts = {key: self._store.script(_COUNT, [key], _KEPT_MS) for key in keys}
        evicted = evicted_keys(self._store)
        signs = Signs(
            lost=any(count <= self._counts.get(key, 0) for key, count in counts.items()),
            evicted=self._evicted is not None and evicted > self._evicted,
        )
        self._counts, self._evicted = counts, evicted
        return signs


def evicted_keys(store: Store) -> int:
    """Since each node started. Raises Unavailable."""
    return sum(int(count or 0) for count in _info(store, "stats", "evicted_keys"))


def server_ids(store: Store) -> list[str]:
    """Each node's is new when it restarts or is replaced. Raises Unavailable."""
    return sorted(set(_info(store, "server", "run_id")))


def eviction_policy(store: Store) -> str:
    """The maxmemory-policy of a node that may evict keys, or "". Raises Unavailable."""
    bounds, policies = (_info(store, "memory", name) for name in ("maxmemory", "maxmemory_policy"))
    bounded = (policy for most, policy in zip(bounds, policies, strict=False) if int(most or 0))
    return next((policy for policy in bounded if policy != "noeviction"), "")


def _info(store: Store, section: str, name: str) -> list[str]:
    keys = [store.key("info", tag) for tag in _tags(store)]
    return [store.script(_INFO, [key], section, name).decode() for key in keys]


def _tags(store: Store) -> list[str]:
    return store.server.tags if store.server else []
