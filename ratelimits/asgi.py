"""For uvicorn, which ends on SIGTERM without running `atexit`."""

import asyncio
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

from django.core.signals import request_started

from ratelimits import runtime

Application = Callable[[Any, Any, Any], Awaitable[None]]


def install() -> None:
    if "uvicorn" in sys.modules and hasattr(signal, "pthread_sigmask"):
        request_started.connect(exit_normally_on_sigterm)


async def exit_normally_on_sigterm(**kwargs: Any) -> None:
    """Once it has finished its requests, uvicorn raises SIGTERM again, which kills the process.

    With the signal blocked from the first time on, it returns instead, and exit hooks run. This
    waits for a request or a socket since uvicorn's handler is in place by then, and is async so
    that it runs in the main thread.
    """
    if not request_started.disconnect(exit_normally_on_sigterm):  # done already, or not needed
        return
    stop_serving = signal.getsignal(signal.SIGTERM)
    if callable(stop_serving) and threading.current_thread() is threading.main_thread():

        def on_sigterm(number: int, frame: FrameType | None) -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
            stop_serving(number, frame)

        signal.signal(signal.SIGTERM, on_sigterm)


def with_lifespan(application: Application) -> Application:
    """Answer the lifespan events that Django does not, and send what is buffered at shutdown."""

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            await application(scope, receive, send)
            return
        while (await receive())["type"] == "lifespan.startup":
            await send({"type": "lifespan.startup.complete"})
        await asyncio.to_thread(runtime.reset)
        await send({"type": "lifespan.shutdown.complete"})

    return serve
