"""The SQL connections of a background thread, which stay open only while its jobs use them."""

import os
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error, connections, reset_queries

IDLE_AFTER = 3.0  # seconds; longer than any job pauses between its queries during an outage
_PERSISTENT = {"CONN_MAX_AGE": 60, "CONN_HEALTH_CHECKS": True}


class JobConnections(ExitStack):
    """Use it in a `with` block, in that thread. They are closed at its end."""

    def __init__(self) -> None:
        super().__init__()
        self._used_at: dict[str, float] = {}  # by alias, of those that may be kept
        self._failed: set[str] = set()
        self._pid = os.getpid()
        self.callback(self.tidy, keep=False)

    def tidy(self, keep: bool) -> None:
        """Call it between runs. Django checks a kept connection before the next run uses it."""
        if os.getpid() != self._pid:  # a fork under gevent has copied the parent's
            return
        reset_queries()
        for connection in connections.all(initialized_only=True):  # this thread's only
            alias = connection.alias
            if alias not in self._used_at and _can_be_kept(connection):
                self._watch(connection)
            in_use = monotonic() - self._used_at.get(alias, float("-inf")) < IDLE_AFTER
            # Under gevent another greenlet's event loop, as in gunicorn's master, makes Django
            # refuse SQL.
            with suppress(SynchronousOnlyOperation, Error):
                if keep and in_use and alias not in self._failed:
                    connection.close_if_unusable_or_obsolete()
                else:
                    connection.close()
        self._failed.clear()

    def _watch(self, connection: Any) -> None:
        """Its first connection, which was opened on the site's terms, is not kept."""
        self._used_at[connection.alias] = float("-inf")
        connection.settings_dict = ChainMap(dict(_PERSISTENT), connection.settings_dict)
        self.enter_context(connection.execute_wrapper(self._note))

    def _note(self, execute: Callable[..., Any], *query: Any) -> Any:
        alias = query[-1]["connection"].alias
        try:
            return execute(*query)
        except Error:  # it may be alive and useless, as on a primary that has been demoted
            self._failed.add(alias)
            raise
        finally:
            self._used_at[alias] = monotonic()


def _can_be_kept(connection: Any) -> bool:
    """SQLite's cost nothing to open, and a pool's are needed by requests."""
    settings = connection.settings_dict
    cheap = connection.vendor == "sqlite" or settings["OPTIONS"].get("pool")
    return bool(settings["AUTOCOMMIT"] and not cheap)  # or it would hold a transaction open
