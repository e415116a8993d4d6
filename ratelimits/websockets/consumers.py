"""The mixin: it stands between a consumer and its client."""

from collections.abc import Awaitable, Iterable
from inspect import isawaitable
from typing import Any

from django.http import HttpRequest

from ratelimits import asgi, extras
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.exceptions import Refused
from ratelimits.models.base import read_scopes
from ratelimits.websockets.calls import Calls
from ratelimits.websockets.sockets import Event, Send, Socket

with extras.needed("channels", by="LimitedConsumerMixin"):
    from channels.exceptions import StopConsumer


class LimitedConsumerMixin:
    """List it before a Channels WebSocket consumer, sync or async."""

    key_scopes: Iterable[str] | None = None  # a key is required, with these scopes
    message_cost = 1
    close_when_limited = False
    handshake: HttpRequest

    def get_message_cost(
        self, text_data: str | None, bytes_data: bytes | None
    ) -> int | Awaitable[int]:
        return self.message_cost

    async def __call__(self, scope: Event, receive: Any, send: Send) -> None:
        if scope["type"] != "websocket":
            raise TypeError(f"LimitedConsumerMixin is for WebSockets, not {scope['type']!r}.")
        await asgi.exit_normally_on_sigterm()
        scopes = None if self.key_scopes is None else frozenset(read_scopes(self.key_scopes))
        calls = Calls(scope, type(self).__name__, scopes)
        self.__socket = socket = Socket(scope, send, calls, self.close_when_limited)
        self.handshake = calls.request
        try:
            await super().__call__(socket.scope, receive, socket.send)  # type: ignore[misc]
        finally:
            await socket.release()

    async def dispatch(self, message: Event) -> None:
        """Channels awaits this in sync consumers too, for each event in turn."""
        socket, handle = self.__socket, super().dispatch  # type: ignore[misc]
        if message["type"] == "websocket.connect":
            if not await socket.admit_handshake():
                raise StopConsumer  # neither `connect` nor `disconnect` runs
        elif message["type"] == "websocket.receive":
            if socket.closed or not await socket.admit_message(await self.__cost(message)):
                return
        else:
            await handle(message)
            return
        try:
            await handle(message)
        except Refused as error:  # from `limiter.slot` or `limiter.reserve`
            await socket.calls.end(error)
            await socket.refuse(error.refusal, final=message["type"] == "websocket.connect")
        except BaseException as error:
            await socket.calls.end(None if isinstance(error, StopConsumer) else error)
            raise
        else:
            await socket.calls.end(rejected=socket.closed and not socket.accepted)

    async def __cost(self, message: Event) -> int:
        cost = self.get_message_cost(message.get("text"), message.get("bytes"))
        cost = await cost if isawaitable(cost) else cost
        if type(cost) is not int or cost < 0:
            raise ValueError(f"A message's cost is a whole number from 0 up, not {cost!r}.")
        return min(cost, MAX_AMOUNT + 1)
