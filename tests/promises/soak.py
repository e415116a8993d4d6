"""How many random runs to make: the same few every time, or as many new ones as SOAK says."""

import os

from hypothesis import HealthCheck, Phase, settings

SOAK = int(os.environ.get("SOAK", "0"))


def runs(count, **options):
    return settings(
        max_examples=count,
        derandomize=not SOAK,
        phases=[Phase.generate],  # shrinking takes minutes, and a failure prints its steps anyway
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        **options,
    )
