"""An event loop's connection to Redis. Its tasks all share it, and replies come in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

import redis

_LOOP_GRACE = 0.02


class Reply(asyncio.Future[Any]):
    """A task that is cancelled waits for it first, and finds it as its error's `reply`."""

    def cancel(self, msg: object = None) -> bool:
        return False

    async def get(self) -> Any:
        try:
            return await self
        except asyncio.CancelledError as cancelled:
            vars(cancelled)["reply"] = self.result()
            raise


class Pipe:
    def __init__(self, connection: Any, timeout: float, forget: Callable[[], object]) -> None:
        """`connection` is one of redis.asyncio's. After `forget()`, no new call may come."""
        self._connection, self._timeout, self._forget = connection, timeout, forget
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Reply, float]] = deque()  # with deadlines
        self._unsent: list[bytes] = []
        self._connected, self._retired = asyncio.Event(), False
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[None] | None = None
        # In a context of its own, or it would keep the first request's alive.
        self._reader = self._loop.create_task(self._read(), context=Context())

    async def send(self, packed: bytes, replies: int) -> Any:
        """The last of the replies, or an error. A caller that is cancelled disturbs no other."""
        alone, deadline = not self._waiting, self._loop.time() + self._timeout
        while replies:
            replies, reply = replies - 1, Reply(loop=self._loop)
            self._waiting.append((reply, deadline))
        self._timer = self._timer or self._loop.call_at(deadline, self._watch)
        if alone and self._connected.is_set():  # the socket is empty, so this does not wait
            await self._connection.send_packed_command((packed,), False)
        else:  # redis-py disconnects when a task is cancelled in a write, so another task writes
            self._unsent.append(packed)
            self._writer = self._writer or self._loop.create_task(self._write())
        return await reply.get()

    async def _write(self) -> None:
        await self._connected.wait()
        with contextlib.suppress(redis.RedisError):  # the reader fails too, and tells the callers
            while self._unsent:
                commands, self._unsent = self._unsent, []
                await self._connection.send_packed_command(commands, False)
        self._writer = None

    async def _read(self) -> None:
        """Ends on a failure, once retired and idle, or as the loop shuts down."""
        failure = redis.ConnectionError()
        try:
            await self._connection.connect()
            self._connected.set()
            while self._waiting or not self._retired:
                try:
                    answer = await self._connection.read_response(disconnect_on_error=False)
                except redis.ResponseError as error:
                    answer = error
                self._waiting.popleft()[0].set_result(answer)
        except Exception as error:  # a credential_provider may raise anything
            failure.__cause__ = error
        finally:
            self._fail(failure)
            await self._connection.disconnect(nowait=True)

    def _watch(self, graced: object = None) -> None:
        """One timer serves all calls, by watching the oldest."""
        self._timer = None
        if not self._waiting:
            return
        oldest = self._waiting[0]
        if oldest[1] > self._loop.time():
            self._timer = self._loop.call_at(oldest[1], self._watch)
        elif oldest is graced:
            sent = self._connected.is_set()  # if not, Redis cannot have run any of the calls
            failure = redis.TimeoutError if sent else redis.ConnectionError
            self._fail(failure("Redis did not answer in time."))
        else:  # other code may have blocked the loop, with the reply there unread
            self._timer = self._loop.call_later(_LOOP_GRACE, self._watch, oldest)

    def _fail(self, error: Exception) -> None:
        while self._waiting:
            self._waiting.popleft()[0].set_result(error)
        if self._writer:
            self._writer.cancel()
        self.retire()

    def retire(self) -> None:
        """Take no more calls, and disconnect when those under way have their replies."""
        if not self._retired:
            self._retired = True
            self._forget()
        if not self._waiting and self._reader is not asyncio.current_task():
            self._reader.cancel()
