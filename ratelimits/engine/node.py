"""Connections to one Redis server: short timeouts, and nothing is ever sent twice."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import redis
import redis.asyncio

from ratelimits.engine.location import Location

ASYNC_CONNECTIONS = 32  # for each event loop
_TRUSTED_FOR = 1.0  # seconds; a connection idle for longer is checked before use
_KEPT_FOR = 60.0
_LOOP_GRACE = 0.02


class Node:
    def __init__(self, location: Location, timeout: float, **address: Any) -> None:
        self.down = False
        self._transport, self._timeout = location.transport, timeout
        self._options = location.options | address | {"protocol": 2, "driver_info": None}
        # A stack shared by all threads, so that short-lived ones leave nothing behind.
        self._idle: deque[tuple[Any, float]] = deque()
        self._loops: dict[asyncio.AbstractEventLoop, _LoopPool] = {}

    def send(self, packed: bytes, replies: int = 1) -> Any:
        """Send commands and return the last reply."""
        now = time.monotonic()
        try:
            connection, used = self._idle.pop()
            if now - used > _TRUSTED_FOR:
                connection.can_read()
        except (IndexError, redis.ConnectionError):
            connection = getattr(redis, self._transport)(
                **self._options, socket_timeout=self._timeout, socket_connect_timeout=self._timeout
            )
        try:
            connection.send_packed_command((packed,), False)
            if replies > 1:
                connection.read_response()
            reply = connection.read_response()
        except redis.exceptions.NoScriptError:
            self._idle.append((connection, now))
            raise
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append((connection, now))
        return reply

    async def asend(self, packed: bytes, replies: int = 1) -> Any:
        loop = asyncio.get_running_loop()
        pool = self._loops.get(loop) or await self._open(loop)
        async with pool.turns:
            if self.down:
                raise redis.ConnectionError("Redis failed while this call waited its turn.")
            async with asyncio.timeout(None) as deadline:
                # If other code blocked the loop past the timeout, the reply may be there unread.
                timer = loop.call_later(
                    self._timeout, lambda: deadline.reschedule(loop.time() + _LOOP_GRACE)
                )
                try:
                    return await self._exchange(pool.idle, packed, replies)
                finally:
                    timer.cancel()

    async def _exchange(self, idle: list[Any], packed: bytes, replies: int) -> Any:
        connection = idle.pop() if idle else None
        if connection is not None and await _closed(connection):
            await connection.disconnect(nowait=True)
        elif connection is None:
            connection = getattr(redis.asyncio, self._transport)(
                **self._options, socket_timeout=None, socket_connect_timeout=None
            )
        try:
            await connection.send_packed_command(packed, False)
            if replies > 1:
                await connection.read_response()
            return await connection.read_response()
        except redis.exceptions.NoScriptError:
            raise
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        finally:
            idle.append(connection)

    async def _open(self, loop: asyncio.AbstractEventLoop) -> "_LoopPool":
        async def lifetime() -> AsyncIterator[None]:
            try:
                yield
            finally:  # a loop closes its async generators as it shuts down
                del self._loops[loop]
                for connection in pool.idle:
                    await connection.disconnect(nowait=True)

        pool = self._loops[loop] = _LoopPool(lifetime())
        await anext(pool.lifetime)
        return pool

    def trim(self, older_than: float = _KEPT_FOR) -> None:
        """Close the connections that have sat idle."""
        try:
            while time.monotonic() - self._idle[0][1] >= older_than:
                self._idle.popleft()[0].disconnect()
        except IndexError:
            pass


class _LoopPool:
    def __init__(self, lifetime: AsyncIterator[None]) -> None:
        self.lifetime = lifetime
        self.idle: list[Any] = []
        self.turns = asyncio.Semaphore(ASYNC_CONNECTIONS)


async def _closed(connection: Any) -> bool:
    try:
        return bool(connection.is_connected and await connection.can_read())
    except redis.ConnectionError:
        return True
