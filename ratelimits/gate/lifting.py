"""Ending bans and lockouts by hand, for the admin and the shell."""

from collections.abc import Iterable

from ratelimits.gate import addresses, bans, names
from ratelimits.models import Ban


def subjects_named(who: str) -> list[str]:
    """What typed text may stand for: a login name, and an address if it reads as one."""
    address = addresses.parse(who.strip().removesuffix("/64"))
    return [f"n{names.digest(who)}", *([address.subject] if address.number is not None else [])]


def lift(subjects: Iterable[str]) -> int:
    """Say how many listed bans and lockouts ended.

    Raises Unavailable when Redis is down. Bans, which are only rows, have ended even so.
    """
    subjects = sorted(set(subjects))
    ended = sum(Ban.objects.filter(kind=Ban.Kind.BAN, subject=s).delete()[0] for s in subjects)
    return ended + sum(map(bans.lift, subjects))
