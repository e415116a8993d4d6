"""What a stopping process could not give to SQL. It waits on disk for the site's next process."""

import base64
import hashlib
import json
import logging
import os
import secrets
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.conf import settings
from django.db import DataError, router
from django.utils.encoding import force_bytes

from ratelimits import schemas
from ratelimits.engine import clock
from ratelimits.engine.store import Store
from ratelimits.models import Receipt, Refund, Run
from ratelimits.models.history import moment
from ratelimits.models.writing import writing
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage import collection
from ratelimits.reporting.usage.inbox import Batch
from ratelimits.reporting.usage.recovery import disk

logger = logging.getLogger("ratelimits")

# The options of a database that can say which one it is. Others may hold a password that rotates.
_PLACING_OPTIONS = (
    *("service", "options", "host", "hostaddr", "port", "dbname"),
    *("database", "unix_socket", "read_default_file"),
)


class Leftovers(NamedTuple):
    """A stored format: a release must go on reading it."""

    key: str  # random
    batches: Sequence[Batch]
    refunds: Sequence[tuple[str, str, int, int]]  # the counter, subject, at and units of a Refund

    def pack(self) -> bytes:
        batches = [(*batch[:2], base64.b64encode(batch.body).decode()) for batch in self.batches]
        return zlib.compress(json.dumps([self.key, batches, self.refunds]).encode(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> "Leftovers":
        """Raises ValueError."""
        try:
            key, batches, refunds = json.loads(zlib.decompress(packed))
            return cls(key, [Batch(s, n, base64.b64decode(b)) for s, n, b in batches], refunds)
        except (zlib.error, TypeError) as error:
            raise ValueError(error) from None


def gather(batches: Sequence[Batch], counting: Store) -> Leftovers:
    """While Redis is down, this takes the refunds that it is owed out of the store."""
    debts = counting.debts.take() if counting.is_down else ()
    refunds = [
        (json.dumps(counter.dump()), subject, at, -units)
        for counters, subject, at, units in debts
        for counter in counters
        if units < 0
    ]
    return Leftovers(secrets.token_hex(16), batches, refunds)


def save_refunds(left: Leftovers) -> None:
    """Saving them twice does no harm. Raises what SQL does."""
    if not left.refunds or schemas.was_dropped():
        return
    rows = [Refund(counter=c, subject=who, at=at, units=n) for c, who, at, n in left.refunds]
    with writing(router.db_for_write(Refund)):
        if Receipt.objects.get_or_create(key=left.key, defaults={"at": moment(clock.now())})[1]:
            Refund.objects.bulk_create(rows, batch_size=200)


def leave(left: Leftovers) -> bool:
    """Whether they are now on disk."""
    if not (left.batches or left.refunds):
        return False
    try:
        disk.write(_name(left), left.pack())
    except OSError as error:
        logger.error("This process's last usage cannot be left on disk. %s", error)
        return False
    return True


def withdraw(left: Leftovers) -> None:
    """SQL has taken them after all."""
    _remove(_name(left))


def save_all() -> bool:
    """Move this site's from disk to SQL. Returns whether there were any. Raises what SQL does."""
    if not (names := _own_names()) or schemas.was_dropped():
        return False
    Run.objects.using(router.db_for_write(Run)).exists()  # while SQL is down, no file is read
    return sum(map(_save, names)) > 0


def _own_names() -> list[str]:
    try:
        names = disk.names()
    except OSError as error:
        _complain(error)
        return []
    keys = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS) if names else ()
    own = tuple(map(_site, keys))
    return [name for name in names if name.startswith(own)]


def _save(name: str) -> bool:
    try:
        packed = disk.read(name)
    except FileNotFoundError:  # another process has saved it
        return False
    except OSError as error:
        _complain(error)
        return False
    try:
        left = Leftovers.unpack(packed)
        collection.save(left.batches)
        save_refunds(left)
    except (ValueError, DataError) as error:
        logger.error("A file of usage on disk is damaged, and is skipped. %s", error)
    return _remove(name)


def _remove(name: str) -> bool:
    try:
        disk.remove(name)
    except OSError as error:
        _complain(error)
        return False
    return True


def _complain(error: OSError) -> None:
    notices().log(logging.WARNING, "Usage on disk cannot be taken up. %s", str(error))


def _name(left: Leftovers) -> str:
    return f"{_site(settings.SECRET_KEY)}-{left.key}"


def _site(secret_key: str | bytes) -> str:
    """It differs for each site, database and schema."""
    database: dict[str, Any] = settings.DATABASES[router.db_for_write(Run)]
    place = [database.get(name) or "" for name in ("HOST", "PORT", "USER", "NAME")]
    if "sqlite" in database["ENGINE"]:
        place = [os.path.realpath(str(database["NAME"]))]
    options = database.get("OPTIONS") or {}
    place += [*(options.get(name, "") for name in _PLACING_OPTIONS), schemas.home()]
    described = json.dumps([str(part) for part in place]).encode()
    return hashlib.sha256(described + force_bytes(secret_key)).hexdigest()[:32]
