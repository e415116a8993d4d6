"""The policy where this app's tables may be out of reach by design."""

import math
from typing import Any

from ratelimits.policy.cache import Policy
from ratelimits.policy.snapshot import Rows, Snapshot


class Tableless(Policy):
    """Of a public schema that has none. Decorators and the default login limits still apply."""

    def __init__(self) -> None:
        super().__init__()
        self.snapshot, self.fresh_until = Snapshot(Rows()), math.inf

    def reload(self, ahead: float = 0) -> Snapshot:
        return self.snapshot

    def find(self, directory: Any, name: Any) -> None:
        return None

    def find_key(self, secret: str, address: str) -> None:
        return None


class SwitchedOff(Policy):
    """While ENABLED is false, as in a site's own tests. One that forbids queries has no rows."""

    def reload(self, ahead: float = 0) -> Snapshot:
        try:
            return super().reload(ahead)
        except (AssertionError, RuntimeError):  # from SimpleTestCase, and from pytest-django
            return Snapshot(Rows()) if self.snapshot.missing else self.snapshot
