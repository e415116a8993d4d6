"""Report jobs. The view takes one of the caller's slots, and the job that it queued frees it."""

import threading
import time
import uuid
from typing import Any

from django.conf import settings
from django.core.cache import cache

from project import zones
from ratelimits import limiter

PENDING = "3 concurrent"
KEPT = 3600  # seconds


def queue(owner: str, year: int) -> uuid.UUID:
    """Raises `limiter.Refused`, which a view answers with a 429, if three are pending."""
    id = uuid.uuid4()
    with limiter.slot(f"reports:{owner}", PENDING) as slot:
        _store(owner, id, status="pending", year=year)
        ticket = slot.hand_off(lifetime=settings.REPORT_SECONDS + 60)
    # With a broker, `build` would be a Celery task and this `build.delay(...)`.
    threading.Thread(target=build, args=(ticket, owner, id, year), daemon=True).start()
    return id


def build(ticket: str, owner: str, id: uuid.UUID, year: int) -> None:
    outcome: dict[str, Any] = {"status": "failed"}
    try:
        with limiter.resume(ticket):
            time.sleep(settings.REPORT_SECONDS)
            outcome = {"status": "done", "clock_changes": zones.clock_changes(year)}
    finally:
        _store(owner, id, year=year, **outcome)


def find(owner: str, id: uuid.UUID) -> Any:
    return cache.get(f"report:{owner}:{id}")


def _store(owner: str, id: uuid.UUID, **report: Any) -> None:
    cache.set(f"report:{owner}:{id}", {"id": id, **report}, KEPT)
