"""Subjects: whose use a counter or a row of history holds."""

import hashlib
import operator
from collections.abc import Callable
from enum import Enum


class Kind(Enum):
    """Each value starts the stored form, in Redis and in SQL. Only ever add to these."""

    ACCOUNT = "a"
    TENANT = "t"
    USER = "u"
    KEY = "k"  # the first key in a chain of rotations
    ADDRESS = "i"  # an IPv4 address, or an IPv6 /64
    NETWORK = "w"  # an IPv6 /48
    PROXY = "p"  # all the clients of a proxy that is not trusted, by its address
    LOGIN_NAME = "n"  # its digest
    KNOWN_BROWSERS = "b"  # all that have signed in with one name, by that name's digest
    BROWSER = "d"  # one of those, by its own id
    CUSTOM = "x"  # a key that the site's code chose
    RESERVATION = "r"
    EVERYONE = "*"
    OTHERS = ""  # all the addresses that a slice of history has no room for

    def of(self, id: object) -> "Subject":
        """`Kind.ACCOUNT.of(12)`. An id that is long or odd is stored as its digest."""
        text = str(id)
        if len(text) > 64 or not text.isprintable() or "}" in text or text.startswith("~"):
            text = "~" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
        return Subject(self._value_ + text)

    def holds(self, stored: str) -> bool:
        """Whether a subject, or its stored form, is of this kind."""
        return stored[:1] == self._value_

    @property
    def stored_range(self) -> tuple[str, str]:
        """Bounds for a `__range` look-up, which can use an index where LIKE cannot."""
        return self._value_, chr(ord(self._value_) + 1)


def is_one_of(*kinds: Kind) -> Callable[[str], bool]:
    """A quick `holds` for several kinds, or for many subjects."""
    return operator.methodcaller("startswith", tuple(kind.value for kind in kinds))


class Subject(str):
    """Its text is its stored form, so it goes into a key or a row as it is.

    `Subject(row.subject)` reads one back, and `Kind.of` makes one.
    """

    __slots__ = ()

    @property
    def kind(self) -> Kind:
        return Kind(self[:1])

    @property
    def id(self) -> str:
        return self[1:]


EVERYONE = Kind.EVERYONE.of("")
OTHERS = Kind.OTHERS.of("")
