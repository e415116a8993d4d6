"""A connection's side of the limits: its slot, its watch, and its frames and close codes."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder

from ratelimits.core.refusals import Refusal
from ratelimits.engine.slots import Held
from ratelimits.http.responses import body
from ratelimits.websockets.calls import KEY_PROTOCOL, Calls, split_protocols

Event = dict[str, Any]
Send = Callable[[Event], Awaitable[None]]

RECHECK_EVERY = 1.0  # seconds
_CLOSE_CODES = 4000  # plus the refusal's HTTP status


class Socket:
    """One connection, from its handshake until its slot is released."""

    def __init__(self, scope: Event, send: Send, calls: Calls, only_closes: bool) -> None:
        protocols, key = split_protocols(list(scope.get("subprotocols") or ()))
        self.scope = {**scope, "subprotocols": protocols} if key else scope
        self.calls, self.closed = calls, False
        self._send, self._only_closes, self.accepted = send, only_closes, False
        self._key_protocol = KEY_PROTOCOL if key else None
        self._slot: Held | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def send(self, event: Event) -> None:
        """What the consumer sends after the close is dropped, since it may not know of it yet."""
        if self.closed:
            return
        if event["type"] == "websocket.accept":
            self.accepted = True
            # A browser hangs up unless one of the subprotocols that it offered is chosen.
            event = {**event, "subprotocol": event.get("subprotocol") or self._key_protocol}
        self.closed = event["type"] == "websocket.close"
        await self._send(event)

    async def admit_handshake(self) -> bool:
        admission = await self.calls.handshake()
        if admission.refusal:
            await self.calls.end()
            await self.refuse(admission.refusal, final=True)
            return False
        if admission.slot:
            self._slot = admission.slot
            self._slot.keep_for(self)
        self._watcher = asyncio.create_task(self._watch())
        return True

    async def admit_message(self, cost: int) -> bool:
        refusal = (await self.calls.message(cost)).refusal
        if refusal:
            await self.calls.end()
            await self.refuse(refusal)
        return not refusal

    async def release(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._slot:
            await self._slot.release(True)

    async def _watch(self) -> None:
        """For a client that only listens."""
        while not self.closed:
            await asyncio.sleep(RECHECK_EVERY)
            if refusal := await self.calls.objection():
                await self.refuse(refusal, final=True)

    async def refuse(self, refusal: Refusal, final: bool = False) -> None:
        """Tell the client, and close the socket if this is final or trying again cannot help.

        A handshake is accepted first, since a browser shows its script nothing of one that is not.
        """
        may_go_on = refusal.status in (429, 503) or refusal.code == "cost_exceeds_plan"
        with contextlib.suppress(OSError):  # the client has gone
            if not self.accepted:
                protocol = next(iter(self.scope.get("subprotocols") or ()), None)
                await self.send({"type": "websocket.accept", "subprotocol": protocol})
            if not self._only_closes:
                text = json.dumps(
                    await body(True, self.calls.request, refusal), cls=DjangoJSONEncoder
                )
                await self.send({"type": "websocket.send", "text": text})
            if final or self._only_closes or not may_go_on:
                code = _CLOSE_CODES + refusal.status
                reason = f"{refusal.code} {refusal.retry_after or ''}".strip()
                await self.send({"type": "websocket.close", "code": code, "reason": reason})
