"""Taking over the keys of djangorestframework-api-key, whose secrets are known only as hashes."""

import re
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.contrib.auth.hashers import identify_hasher
from django.core.management.base import CommandError
from django.db.models import Model
from django.utils import timezone
from django.utils.text import slugify

from ratelimits.models import Account, APIKey, Change, Plan, tokens
from ratelimits.models.changes import acting

DEFAULT_MODEL = "rest_framework_api_key.APIKey"
_FIELDS = ("prefix", "hashed_key", "name", "created", "revoked", "expiry_date")


def _once_imported() -> set[str]:
    """The prefixes in Changes, which outlive a key: "API key ci (AbCd1234) [Acme]"."""
    imports = Change.objects.filter(kind="apikey", action="imported")
    summaries = imports.values_list("summary", flat=True)
    return {prefix for text in summaries for prefix in re.findall(r"\((\w{8})\)", text)}


class Importer:
    """`into` is the account for every key, or else the plan for the accounts that are created."""

    def __init__(
        self, label: str, into: Account | Plan, account_field: str | None, user_field: str | None
    ) -> None:
        self._into, self._account_field, self._user_field = into, account_field, user_field
        self._owners: dict[str, object] = {}
        try:
            self._model = model = apps.get_model(label)
        except (LookupError, ValueError):
            message = f"There is no model {label!r}. Its app must be in INSTALLED_APPS for this."
            raise CommandError(message) from None
        fields = {field.name: field for field in model._meta.concrete_fields}
        for name in filter(None, (*_FIELDS, account_field, user_field)):
            if name not in fields:
                raise CommandError(f"{label} has no field {name!r}. It has: {', '.join(fields)}.")
        if user_field and fields[user_field].related_model is not get_user_model():
            raise CommandError(f"{label}.{user_field} is not a foreign key to the user model.")
        generator = getattr(getattr(model, "objects", None), "key_generator", None)
        self._secret_length = getattr(generator, "secret_key_length", 32)

    def run(self) -> list[tuple[str, str, str, str]]:
        """Each key's prefix, name and account, and what became of it."""
        known = APIKey.objects.exclude(imported_hash="").select_related("account")
        imported = {(key.hint, key.created_at): key for key in known}
        report, once_imported = [], _once_imported()
        for old in self._model._base_manager.order_by("created"):
            key, result = imported.get((old.prefix, old.created)), "already imported"
            if key is None and old.prefix in once_imported:
                report.append((old.prefix, old.name, "-", "deleted here, so left out"))
                continue
            if key is None:
                key, result = self._copy(old), "imported"
            elif old.revoked and not key.revoked_at:
                key.revoke()
                result = "revoked since the last import"
            report.append((key.hint, key.name, key.account.slug, f"{result} ({key.status})"))
        return report

    def _copy(self, old: Any) -> APIKey:
        self._check_usable(old)
        account = self._account_of(old)
        with acting(None, "imported"):
            return APIKey.objects.create(
                account=account,
                name=(old.name.strip() or old.prefix)[:100],
                user=getattr(old, self._user_field) if self._user_field else None,
                hint=old.prefix,
                imported_hash=old.hashed_key,
                created_at=old.created,
                expires_at=old.expiry_date,
                revoked_at=timezone.now() if old.revoked else None,
            )

    def _check_usable(self, old: Any) -> None:
        if not tokens.IMPORTED.fullmatch(f"{old.prefix}.{'x' * self._secret_length}"):
            raise CommandError(
                f"The key {old.prefix!r} is not 8 characters, a dot and 32 more, so it would not "
                "be recognised. Nothing was imported."
            )
        try:
            if not (old.revoked or old.hashed_key.startswith("sha512$$")):
                identify_hasher(old.hashed_key)
        except ValueError:
            raise CommandError(
                f"The key {old.prefix} was hashed with {old.hashed_key.partition('$')[0][:30]!r}, "
                "which is not in PASSWORD_HASHERS. Add it there. Nothing was imported."
            ) from None

    def _account_of(self, old: Any) -> Account:
        if isinstance(self._into, Account):
            return self._into
        owner = getattr(old, self._account_field) if self._account_field else None
        if owner in (None, ""):
            owner, name, slug = old, old.name, f"{slugify(old.name)[:80]}-{old.prefix}".lstrip("-")
        elif isinstance(owner, Model):
            name = str(owner)
            slug = slugify(getattr(owner, "slug", "")) or f"{owner._meta.model_name}-{owner.pk}"
        else:
            name, slug = str(owner), slugify(owner)
        if not slug or self._owners.setdefault(slug, owner) != owner:
            raise CommandError(
                f"The {self._account_field} {name!r} of the key {old.prefix} makes no slug of its "
                "own, so it would share another's budget. Rename it. Nothing was imported."
            )
        fields = {"name": (name.strip() or slug)[:200], "plan": self._into}
        return Account.objects.get_or_create(slug=slug, defaults=fields)[0]
