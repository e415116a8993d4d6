"""The time that budgets run on: the real one, unless a test has supplied its own."""

import time

supplied: float | None = None


def now() -> float:
    return supplied or time.time()
