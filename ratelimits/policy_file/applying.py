"""Making the stored policy what a file says, through `save()`, so that each edit is checked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import Model, Q

from ratelimits.engine import clock
from ratelimits.models import (
    Account,
    AlertRule,
    Change,
    Controls,
    Endpoint,
    Limit,
    Override,
    Plan,
    Rule,
)
from ratelimits.models.changes import acting
from ratelimits.models.history import moment
from ratelimits.models.writing import writing
from ratelimits.policy import audit
from ratelimits.policy.cache import database
from ratelimits.policy_file.layout import (
    ALERT_RULES,
    ENDPOINTS,
    ON_AN_ACCOUNT_ALONE,
    PLANS,
    RULES,
    SECTIONS,
    Section,
    fields_of,
    name_of,
    named,
)
from ratelimits.policy_file.pairing import pair
from ratelimits.policy_file.reading import Entry, PolicyFile
from ratelimits.policy_file.syntax import Mistake, did_you_mean
from ratelimits.policy_file.values import example, written
from ratelimits.policy_file.writing import limits_by_owner
from ratelimits.preview import Effect, State, effects
from ratelimits.preview.effect import some_of

AUTHOR = "ratelimits_policy"


@dataclass(frozen=True)
class Applied:
    changes: list[Change]
    effects: list[Effect]
    kept: list[str]  # not in the file, and not pruned; each as the file would name it


def apply(file: PolicyFile, prune: bool = False, by: str = AUTHOR) -> Applied:
    """All of it or, raising Mistake, none. The rows of `file` are used up."""
    with writing(database()), acting(by), audit.collecting() as changes:
        run = _Run(file, prune)
        before = State.read()
        kept = [f"{row._meta.verbose_name} {name_of(row)}" for row in run.store()]
        return Applied(changes, effects(before, State.read()) if changes else [], kept)


@contextmanager
def trying(file: PolicyFile, prune: bool = False) -> Iterator[Applied]:
    """The file is applied inside the block, where no other process sees it, and then undone."""
    with writing(database()):
        yield apply(file, prune)
        transaction.set_rollback(True, database())


class _Run:
    def __init__(self, file: PolicyFile, prune: bool) -> None:
        self.file, self.prune = file, prune
        list(Plan.objects.select_for_update().order_by("pk"))  # a second run waits for this one
        self.rows = {s: {name_of(row): row for row in s.stored()} for s in SECTIONS}
        self.unlisted = {
            section: [row for name, row in rows.items() if name not in file.entries[section]]
            for section, rows in self.rows.items()
        }

    def store(self) -> list[Model]:
        """In an order that lets each row pass its checks. Returns the unlisted rows that stay."""
        self._check_names()
        self._delete(self.unlisted[RULES] + self.unlisted[ALERT_RULES] if self.prune else [])
        self._free_defaults()
        # An endpoint cannot lose its account name field until its limits per account named go.
        late = [e for name, e in self.file.entries[ENDPOINTS].items() if self._loses_name(name, e)]
        for section in (PLANS, ENDPOINTS, RULES):
            for entry in self.file.entries[section].values():
                if entry not in late:
                    self._store(section, entry)
        # There can be only one outage rule, so the old one must change its kind first.
        alert_rules = self.file.entries[ALERT_RULES].values()
        for entry in sorted(alert_rules, key=lambda e: e.row.kind == AlertRule.Kind.OUTAGE):
            self._store(ALERT_RULES, entry)
        dropped, site_wide = self._store_limits()
        unlisted = [*site_wide, *self.unlisted[ENDPOINTS], *self.unlisted[PLANS]]
        self._delete([*dropped, *unlisted] if self.prune else dropped)
        for entry in late:
            self._store(ENDPOINTS, entry)
        if self.file.controls or self.prune:
            _save(self.file.controls or Entry(Controls(pk=1), 0, "", {}), Controls.load())
        return [] if self.prune else [*unlisted, *self.unlisted[RULES], *self.unlisted[ALERT_RULES]]

    def _check_names(self) -> None:
        """Refuse a name that an account's rule has, or that differs from another only by a slip."""
        for name in Rule.objects.filter(ON_AN_ACCOUNT_ALONE).values_list("name", flat=True):
            if entry := self.file.entries[RULES].get(name):
                message = f'A rule on an account has this name. Use another, such as "{name} 2".'
                raise Mistake(message, entry.line)
        for section, plain in ((PLANS, str.lower), (ENDPOINTS, lambda name: name.rstrip("/"))):
            entries, stored = self.file.entries[section], self.rows[section]
            taken = {plain(name): name for name in stored if name in entries or not self.prune}
            for name, entry in entries.items():
                if name not in stored and (twin := taken.setdefault(plain(name), name)) != name:
                    kind = section.model._meta.verbose_name
                    message = f'"{name}" would be a second {kind} beside "{twin}". Use that name.'
                    raise Mistake(message, entry.line)

    def _loses_name(self, name: str, entry: Entry) -> bool:
        stored = self.rows[ENDPOINTS].get(name)
        return bool(stored and stored.name_field and not entry.row.name_field)

    def _free_defaults(self) -> None:
        """Clear each `default_for` that the file gives to another plan, since it is unique."""
        claims: dict[str, Entry] = {}
        for entry in self.file.entries[PLANS].values():
            if (kind := entry.row.default_for) and claims.setdefault(kind, entry) is not entry:
                message = (
                    f'The plan on line {claims[kind].line} has "default_for: {kind}" already. '
                    "Keep it on one of them."
                )
                raise Mistake(message, entry.nodes["default_for"].line)
        for plan in self.rows[PLANS].values():
            if plan.default_for in claims and claims[plan.default_for].row.slug != plan.slug:
                plan.default_for = None
                plan.save()

    def _store(self, section: Section, entry: Entry) -> None:
        name = name_of(entry.row)
        lists = {
            field.name: [self._find(entry, field, x) for x in entry.related.get(field.name, ())]
            for field in section.model._meta.many_to_many
        }
        row = self.rows[section][name] = _save(entry, self.rows[section].get(name))
        for field, rows in lists.items():
            getattr(row, field).set(rows)

    def _find(self, entry: Entry, field: Any, typed: str) -> Any:
        """The row that an entry refers to by name."""
        model = field.related_model
        if section := next((s for s in SECTIONS if s.model is model), None):
            rows, where = self.rows[section], f"Add it under {section.title}."
            names = self.file.entries[section].keys() if self.prune else rows.keys()
        else:
            rows = {name_of(row): row for row in model.objects.all()}
            names, where = rows.keys(), "Add it in the admin first."
        if (name := name_of(named(model, typed.strip()))) not in names:
            message = f'There is no {model._meta.verbose_name} "{typed[:80]}". '
            message += f"{did_you_mean(name, names)}{where} "
            raise Mistake(message + example(field), entry.nodes[field.name].line)
        return rows[name]

    def _store_limits(self) -> tuple[list[Limit], list[Limit]]:
        """Returns the stored limits that the file lacks: those of its plans and endpoints, and the
        site-wide ones."""
        lists: dict[Model | None, list[Entry]] = {
            self.rows[section][name]: entry.limits
            for section in (PLANS, ENDPOINTS)
            for name, entry in self.file.entries[section].items()
        }
        lists[None] = self.file.limits
        stored = limits_by_owner()
        pairs: list[tuple[Entry, Limit | None]] = []
        for owner, entries in lists.items():
            self._place(entries, owner)
            wanted, is_whole = [entry.row for entry in entries], bool(owner) or self.prune
            pairs += zip(entries, pair(wanted, stored.get(owner, []), is_whole), strict=True)
        paired = {old for _entry, old in pairs}
        left = {owner: [x for x in own if x not in paired] for owner, own in stored.items()}
        dropped = [limit for owner in lists if owner for limit in left.get(owner, [])]
        _save_limits(pairs, [x for own in left.values() for x in own] if self.prune else dropped)
        return dropped, left.get(None, [])

    def _place(self, entries: list[Entry], owner: Model | None) -> None:
        """Give each limit of one list its plan and its endpoint, and check it among the others."""
        siblings: dict[object, list[Limit]] = defaultdict(list)
        for entry in entries:
            limit = entry.row
            limit.plan = owner if isinstance(owner, Plan) else None
            limit.endpoint = owner if isinstance(owner, Endpoint) else None
            if name := entry.related.get("endpoint"):
                limit.endpoint = self._find(entry, fields_of(Limit)["endpoint"], name)
            with entry.blamed():
                limit.check_among(siblings[limit.endpoint])
            siblings[limit.endpoint].append(limit)

    def _delete(self, rows: Sequence[Model]) -> None:
        plans = [row for row in rows if isinstance(row, Plan)]
        endpoints = [row for row in rows if isinstance(row, Endpoint)]
        if plans:
            Account.objects.store_scheduled()
        for plan in plans:
            accounts = Account.objects.filter(Q(plan=plan) | Q(next_plan=plan))
            if count := accounts.count():
                raise Mistake(
                    f'The plan "{plan.slug}" cannot be pruned, because it has accounts: '
                    f"{some_of(accounts[:3], count)}. Move them first, or keep it in the file."
                )
        ids = [row.pk for row in rows if isinstance(row, Limit)]
        limits = Limit.objects.filter(Q(pk__in=ids) | Q(plan__in=plans) | Q(endpoint__in=endpoints))
        _check_overrides(set(limits))
        limits.delete()
        for row in rows:
            if isinstance(row, Rule) and row.account_id:  # its account is no part of the file
                row.networks = row.user_agents = ""
                row.save()
            elif not isinstance(row, Limit):
                row.delete()


def _check_overrides(going: set[Limit]) -> None:
    for override in Override.objects.lasting_past(moment(clock.now())).filter(limit__in=going):
        if override.heir() in (None, *going):
            assert override.limit
            raise Mistake(
                f'The limit "{override.limit}" [{override.limit.place}] is not in the file, but '
                f"{override.account} has an override of it. Keep the limit, or end the override."
            )


def _save_limits(pairs: list[tuple[Entry, Limit | None]], going: list[Limit]) -> None:
    """Each is checked against the limits that already are as they will stay, so no order of
    saving can refuse a policy that is sound as a whole."""
    unsettled = {limit.pk for limit in going}
    unsettled |= {old.pk for entry, old in pairs if old and _edited_fields(entry, old)}
    for entry, old in pairs:
        (old or entry.row).saved_with = unsettled
        unsettled.discard(_save(entry, old).pk)


def _save(entry: Entry, stored: Any) -> Any:
    """A stored row keeps its id, and is written only if it differs."""
    edited = _edited_fields(entry, stored) if stored else []
    for name in edited:
        setattr(stored, name, getattr(entry.row, name))
    if edited or not stored:
        with entry.blamed():
            (stored or entry.row).save()
    return stored or entry.row


def _edited_fields(entry: Entry, stored: Model) -> list[str]:
    return [
        name
        for name, field in fields_of(type(stored)).items()
        if not field.many_to_many and written(field, stored) != written(field, entry.row)
    ]
