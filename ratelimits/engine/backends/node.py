"""Connections to one Redis server: short timeouts, and nothing is ever sent twice."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable
from time import monotonic
from typing import Any

import redis
import redis.asyncio

from ratelimits.engine.backends.location import Location
from ratelimits.engine.backends.pipe import Pipe, Reply

_TRUSTED_FOR = 1.0  # seconds; a connection idle for longer is checked before use


class Node:
    def __init__(self, location: Location, timeout: float, host: str, port: int) -> None:
        self.down = False
        self._transport, self._timeout = location.transport, timeout
        self._options = location.connection_options(timeout)
        if "path" not in self._options:
            self._options |= {"host": host, "port": port}
        self._needs_thread = location.needs_thread()
        # A stack shared by all threads, so that short-lived ones leave nothing behind.
        self._idle: deque[tuple[Any, float]] = deque()  # with when each was last used
        self._pipes: dict[asyncio.AbstractEventLoop, Pipe] = {}

    def send(self, packed: bytes, replies: int = 1) -> Any:
        """Send commands and return the last reply, which may be a ResponseError."""
        now = monotonic()
        try:
            connection, used = self._idle.pop()
        except IndexError:
            connection, used = self._connect(), now
        if now - used > _TRUSTED_FOR and _has_ended(connection):
            connection.disconnect()
            connection = self._connect()
        connection.send_packed_command((packed,), False)  # redis-py disconnects on any failure
        while replies:
            replies -= 1
            try:
                reply = connection.read_response()
            except redis.ResponseError as error:
                reply = error.with_traceback(None)
        self._idle.append((connection, now))
        return reply

    def asend(self, packed: bytes, replies: int = 1) -> Awaitable[Any]:
        loop = asyncio.get_running_loop()
        if self._needs_thread:
            reply, sent = Reply(), loop.run_in_executor(None, self.send, packed, replies)
            sent.add_done_callback(lambda _: reply.set_result(sent.exception() or sent.result()))
            return reply.get()
        if loop not in self._pipes:
            untimed = {"socket_timeout": None, "socket_connect_timeout": None}  # the pipe times it
            connection = getattr(redis.asyncio, self._transport)(**self._options | untimed)
            self._pipes[loop] = Pipe(connection, self._timeout, lambda: self._pipes.pop(loop))
        return self._pipes[loop].send(packed, replies)

    def _connect(self) -> Any:
        try:
            connection = getattr(redis, self._transport)(**self._options)
            connection.connect()
        except Exception as error:  # such as a mistyped option, or a credential_provider's own
            raise redis.ConnectionError from error
        return connection

    def trim(self, idle_for: float) -> None:
        with contextlib.suppress(IndexError):
            while monotonic() - self._idle[0][1] >= idle_for:
                self._idle.popleft()[0].disconnect()

    def close(self) -> None:
        """Later calls connect anew, to whichever server has the address by then."""
        self.trim(0)
        for loop, pipe in list(self._pipes.items()):
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(pipe.retire)


def _has_ended(connection: Any) -> bool:
    """Redis says nothing unasked, so anything to read is the end of the connection."""
    try:
        return bool(connection.can_read())
    except redis.ConnectionError:
        return True
