"""Where batches of tallies wait in Redis, oldest first, so that they outlive a killed process.

One process at a time moves them on to SQL. Their sender also saves them there a little later, so
Redis may lose or drop any of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ratelimits.engine.store import Store
from ratelimits.reporting.usage.upserts import chunks

MAX_BYTES = 32 * 2**20
KEPT_MS = 3 * 86_400_000  # after the last batch came
_SENDER_KEPT_MS = 3_600_000
PAGE = 100
_NAME, _ID = 16, 28  # a batch opens with its sender's name, and then its number

# KEYS: batches, their bytes, metrics, the sender's last number.
# ARGV: batch, number, most bytes, two lifetimes, then pairs of a metric and its increase.
_PUSH = """
if tonumber(redis.call('GET', KEYS[4]) or 0) >= tonumber(ARGV[2]) then return 0 end
local count = redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('SET', KEYS[4], ARGV[2], 'PX', ARGV[5])
if count == 1 then redis.call('DEL', KEYS[2]) end
local size = redis.call('INCRBY', KEYS[2], #ARGV[1])
while size > tonumber(ARGV[3]) and count > 1 do
  size, count = redis.call('INCRBY', KEYS[2], -#redis.call('LPOP', KEYS[1])), count - 1
end
for i = 6, #ARGV, 2 do redis.call('HINCRBY', KEYS[3], ARGV[i], ARGV[i + 1]) end
for i = 1, 3 do redis.call('PEXPIRE', KEYS[i], ARGV[4]) end
return 1
"""

# By id and not by position, since the cap or another run may have removed some already.
_REMOVE = """
for _, id in ipairs(ARGV) do
  local oldest = redis.call('LINDEX', KEYS[1], 0)
  if oldest and string.sub(oldest, 1, #id) == id then
    redis.call('LPOP', KEYS[1])
    if redis.call('INCRBY', KEYS[2], -#oldest) <= 0 then redis.call('DEL', KEYS[2]) end
  end
end
return 1
"""

_CLAIM = """
if redis.call('GET', KEYS[2]) or not redis.call('LINDEX', KEYS[1], 0) then return 0 end
redis.call('SET', KEYS[2], 1, 'PX', ARGV[1])
return 1
"""


class Batch(NamedTuple):
    """A sender numbers its batches from 1 and sends them in that order."""

    sender: str
    number: int
    body: bytes

    @property
    def id(self) -> bytes:
        return f"{self.sender:>{_NAME}}{self.number:0{_ID - _NAME}}".encode()


class Inbox:
    """Every method raises Unavailable."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys = [store.key(name) for name in ("tallies", "waiting", "metrics")]
        self._batches, self._bytes, self._metrics = self._keys

    def push(self, batch: Batch, metrics: Mapping[str, int]) -> None:
        """Safe to repeat after a timeout. Past MAX_BYTES, the oldest batches are dropped."""
        keys = [*self._keys, self._store.key(f"sent:{batch.sender}")]
        limits = (MAX_BYTES, KEPT_MS, _SENDER_KEPT_MS)
        increases = chain.from_iterable(metrics.items())
        self._store.script(_PUSH, keys, batch.id + batch.body, batch.number, *limits, *increases)

    def claim(self, seconds: float) -> bool:
        """Whether any batches wait, and no other caller has been told so in the last `seconds`."""
        keys = [self._batches, self._store.key("claimed")]
        return bool(self._store.script(_CLAIM, keys, round(seconds * 1000)))

    def read(self) -> Iterator[Batch]:
        """The oldest batches, with no gap between them."""
        start, last = 0, list[bytes]()
        while True:  # pages overlap by one, which shows whether the list has shifted meanwhile
            page = self._store.command("LRANGE", self._batches, start, start + PAGE)
            if page[: len(last)] != last:
                return
            for raw in page[len(last) :]:
                yield Batch(raw[:_NAME].decode().strip(), int(raw[_NAME:_ID]), raw[_ID:])
            if len(page) <= PAGE:
                return
            start, last = start + PAGE, page[-1:]

    def remove(self, ids: Sequence[bytes]) -> None:
        for some in chunks(ids):
            self._store.script(_REMOVE, [self._batches, self._bytes], *some)

    def waiting(self) -> int:
        """In bytes."""
        return int(self._store.command("GET", self._bytes) or 0)

    def metrics(self) -> dict[str, int]:
        flat = self._store.command("HGETALL", self._metrics)
        return {name.decode(): int(n) for name, n in zip(flat[::2], flat[1::2], strict=True)}
