"""Finding the endpoint row that a request matches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from re import Pattern
from urllib.parse import unquote

from ratelimits import models
from ratelimits.policy.rules import glob

_FORMAT = re.compile(r"/[^/]+\.([a-z0-9]+|\*)/?$")


@dataclass(frozen=True, eq=False)
class Endpoint:
    id: int
    match: str
    method: str
    cost: int | None
    charge: str
    exempt: bool
    scopes: frozenset[str]
    name_field: str
    priority: int | None
    on_outage: str | None
    meters: frozenset[str] = frozenset()

    @classmethod
    def of(cls, row: models.Endpoint) -> "Endpoint":
        return cls(
            id=row.pk,
            match=unquote(row.match) if row.match.startswith("/") else row.match,  # as Django does
            method=row.method,
            cost=row.cost,
            charge=row.charge,
            exempt=row.exempt,
            scopes=frozenset(row.scopes),
            name_field=row.name_field,
            priority=row.priority,
            on_outage=row.on_outage or None,
            meters=frozenset(row.meters.replace(",", " ").split()),
        )

    def __str__(self) -> str:
        return f"{self.method} {self.match}".strip()

    @property
    def is_for_folder(self) -> bool:
        """Like `/reports/*`, and unlike `/reports/export.*`."""
        return self.match.endswith("*") and not self.match.endswith(".*")

    @cached_property
    def pattern(self) -> Pattern[str]:
        return glob(self.match)

    @cached_property
    def rank(self) -> tuple[bool, bool, int, bool, int]:
        """Exact beats wildcard, and an exact path an exact name; then length, then the method."""
        exact = "*" not in self.match
        length = len(self.match.replace("*", ""))
        return exact, exact and self.match[0] == "/", length, bool(self.method), -self.id


class Endpoints:
    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self.all = sorted(endpoints, key=lambda endpoint: endpoint.rank, reverse=True)
        self._exact: dict[str, list[Endpoint]] = {}
        self._name_globs: list[Endpoint] = []
        # By the folder before the first *, each with its method and, unless it takes the whole
        # folder, its pattern. Reading nothing else keeps thousands of them in the CPU's cache.
        self._path_globs: dict[str, list[tuple[str, Pattern[str] | None, Endpoint]]] = {}
        for endpoint in self.all:
            head, star, tail = endpoint.match.partition("*")
            if not star:
                self._exact.setdefault(head.rstrip("/"), []).append(endpoint)
            elif head.startswith("/"):
                folder, _, rest = head.rpartition("/")
                entry = (endpoint.method, endpoint.pattern if rest or tail else None, endpoint)
                self._path_globs.setdefault(folder, []).append(entry)
            else:
                self._name_globs.append(endpoint)
        self.meters = frozenset[str]().union(*(endpoint.meters for endpoint in self.all))
        self.has_paths = any(endpoint.match[0] == "/" for endpoint in self.all)
        suffixes = (_FORMAT.search(endpoint.match) for endpoint in self.all)
        self.formats = sorted({suffix[1] for suffix in suffixes if suffix})  # such as "json"
        self._depth = max((folder.count("/") for folder in self._path_globs), default=-1)

    def by_name(self, view_name: str, method: str) -> Endpoint | None:
        """A name with no namespace matches in any namespace."""
        names = (view_name, view_name.rpartition(":")[2]) if view_name else ()
        found = [e for name in names for e in self._exact.get(name, ())]
        found += [e for e in self._name_globs if any(map(e.pattern.match, names))]
        return best(*(e for e in found if e.method in ("", method)))

    def by_path(self, path: str, method: str, bare: str = "") -> Endpoint | None:
        """`bare` is the path without its language prefix."""
        if bare and bare != path:
            return best(self.by_path(path, method), self.by_path(bare, method))
        for endpoint in self._exact.get(path.rstrip("/"), ()):
            if endpoint.method in ("", method):
                return endpoint
        found, end = None, 0
        for _ in range(self._depth + 1):
            for only, pattern, endpoint in self._path_globs.get(path[:end], ()):
                if only in ("", method) and (pattern is None or pattern.match(path)):
                    if found is None or endpoint.rank > found.rank:
                        found = endpoint
                    break
            if (end := path.find("/", end + 1)) < 0:
                break
        return found


def best(*endpoints: Endpoint | None) -> Endpoint | None:
    return max(filter(None, endpoints), key=lambda endpoint: endpoint.rank, default=None)
