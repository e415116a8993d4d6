"""One body of logic for sync and async callers.

Logic is written once, as coroutines that take `aio`. With `aio` false they block and never
suspend, so `run` finishes them in a single step with no event loop.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from ratelimits import schemas
from ratelimits.engine import clock

T = TypeVar("T")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Finish a coroutine that was given `aio=False`, and return its result."""
    (result,) = _steps(coroutine)  # had it suspended, there would be more to unpack
    return result  # type: ignore[no-any-return]


@types.coroutine
def _steps(coroutine: Any) -> Generator[Any, None, None]:
    """Yield whatever the coroutine suspends on, and then its result. That is faster than calling
    `send` and catching StopIteration."""
    yield (yield from coroutine)


async def sleep(aio: bool, seconds: float) -> None:
    if clock.supplied:
        clock.supplied += seconds
    elif aio:
        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)


async def blocking(aio: bool, function: Callable[..., T], *args: Any) -> T:
    """Call a function that may block, off the event loop if there is one."""
    return await sync_to_async(schemas.carried(function))(*args) if aio else function(*args)
