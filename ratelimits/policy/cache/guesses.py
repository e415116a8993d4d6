"""Looking up keys that this process has not seen, so that guesses buy few queries.

A key with this site's seal is always looked up. Any other is looked up while few have missed, and
past that only if it is on a list of all the keys. So a key outlives a change of SECRET_KEY.
"""

import hashlib
import hmac
import threading
import time
from collections.abc import Callable

from django.contrib.auth.hashers import check_password
from django.db.models import Q
from django.views.decorators.debug import sensitive_variables

from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.protocol import CHARGE, PEEK, Call
from ratelimits.engine.rates import Rate
from ratelimits.engine.store import Store
from ratelimits.models import APIKey, tokens
from ratelimits.policy.cache.directory import FRESH_FOR
from ratelimits.policy.cache.sql import SQL
from ratelimits.policy.callers import Caller

# Look-ups that found no key: for one guesser, and for all of them in this process.
_MISSES = Budget(
    identify(
        [Counter(Rate.parse("1/second", burst=5)), Counter(Rate.parse("20/second", 20), per=1)]
    )
)
_LISTED = 16  # characters of a digest


class Guesses:
    def __init__(self, sql: SQL) -> None:
        self._sql = sql
        self._misses: Store | None = None
        # The start of each key's digest, and each imported key's hint. Read only under a flood.
        self._listed: set[str] = set()
        self._listed_to = 0  # the highest id that was read
        self._edited: list[int] = []  # ids of keys that were edited since
        self._listed_until = 0.0
        self._listing = threading.Lock()
        self._imported: set[str] = set()  # the hints of the imported keys that have been read

    def edited(self, key_id: int) -> None:
        if self._listed_until or self._listing.locked():
            self._edited.append(key_id)

    @sensitive_variables()
    def look_up(
        self, secret: str, address: str, find: Callable[[str], Caller | None]
    ) -> Caller | None:
        """`find` reads a key by its digest. Raises SQLUnavailable."""
        digest, imported = tokens.digest(secret), tokens.IMPORTED.fullmatch(secret)
        if not (imported or tokens.OURS.fullmatch(secret)):
            return None
        # A real key can still miss, once deleted. Its misses count against it alone.
        alone = (digest, f"{digest}*")
        guesser = alone if tokens.is_sealed(secret) else (address, "*")
        if not self._count(guesser, PEEK):
            if self._is_listed(digest[:_LISTED]):
                guesser = alone
            elif imported and self._is_listed(imported["hint"]):
                guesser = (f"{imported['hint']} {address}", imported["hint"])
            if not self._count(guesser, PEEK):
                return None
        caller = find(digest)
        if caller is None and imported and self._sql.query(self._adopt, secret, imported["hint"]):
            caller = find(digest)
        if caller is None:
            self._count(guesser, CHARGE)
        return caller

    @sensitive_variables()
    def names_imported_key(self, secret: str) -> bool:
        """After `look_up` has missed: whether it is a wrong secret for a key that was imported."""
        imported = tokens.IMPORTED.fullmatch(secret)
        return imported is not None and imported["hint"] in self._imported

    def _count(self, guesser: tuple[str, str], mode: int) -> bool:
        self._misses = self._misses or Store()
        return io.run(self._misses.run(False, _MISSES, guesser, Call(mode, 1))).allowed

    def _is_listed(self, mark: str) -> bool:
        with self._listing:
            if mark not in self._listed and (self._edited or time.monotonic() > self._listed_until):
                self._sql.query(self._list_new_keys)
        return mark in self._listed

    def _list_new_keys(self, using: str) -> None:
        edited = self._edited[:]
        new = Q(pk__gt=self._listed_to) | Q(pk__in=edited) if len(edited) <= 500 else Q()
        keys = APIKey.objects.using(using).filter(new).order_by()
        rows = keys.values_list("pk", "digest", "hint", "imported_hash")
        for pk, digest, hint, imported_hash in rows.iterator():
            if imported_hash:
                self._imported.add(hint)
            self._listed.add(digest[:_LISTED] if digest else hint)
            self._listed_to = max(self._listed_to, pk)
        del self._edited[: len(edited)]
        self._listed_until = time.monotonic() + FRESH_FOR

    @sensitive_variables()
    def _adopt(self, using: str, secret: str, hint: str) -> bool:
        """On an imported key's first use, check it against its old hash and store our digest."""
        keys = APIKey.objects.using(using).filter(hint=hint).exclude(imported_hash="")
        rows = list(keys.values_list("pk", "digest", "imported_hash"))
        if not rows:
            self._imported.discard(hint)
            return False
        self._imported.add(hint)
        for pk, digest, old_hash in rows:
            if digest is None and _fits(secret, old_hash):
                keys.filter(pk=pk, digest=None).update(digest=tokens.digest(secret))
                return True
        return False


@sensitive_variables()
def _fits(secret: str, old_hash: str) -> bool:
    if old_hash.startswith("sha512$$"):
        hashed = "sha512$$" + hashlib.sha512(secret.encode()).hexdigest()
        return hmac.compare_digest(old_hash, hashed)
    return check_password(secret, old_hash)
