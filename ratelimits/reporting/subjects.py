"""What to call a subject in front of staff."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Max, Model
from django.utils.translation import gettext as _

from ratelimits.models import Account, APIKey, Quota, Refusal, Span, Usage
from ratelimits.models.history import OTHERS
from ratelimits.policy.terms import EVERYONE


def names(subjects: Iterable[str]) -> dict[str, str]:
    """A name for every one of the subjects, in at most six queries. Names are not escaped."""
    ids: dict[str, set[str]] = defaultdict(set)
    for subject in subjects:
        ids[subject[:1]].add(subject[1:])
    accounts = Account.objects.filter(pk__in=_pks(Account, ids["a"]))
    keys = APIKey.objects.filter(pk__in=_pks(APIKey, ids["k"]))
    users = get_user_model()._default_manager.filter(pk__in=_pks(get_user_model(), ids["u"]))

    found = {OTHERS: _("Other addresses"), EVERYONE: _("Everyone"), "i": _("Unknown address")}
    found |= {f"a{pk}": name for pk, name in accounts.values_list("pk", "name")}
    found |= {f"u{user.pk}": str(user.get_username()) for user in users}
    for pk, name, account in keys.values_list("pk", "name", "account__name"):
        found[f"k{pk}"] = _("%(account)s, key %(key)s") % {"account": account, "key": name}
    found.update(_tenants([f"t{tenant}" for tenant in ids["t"]]))

    plain = {"a": _("Account %s"), "u": _("User %s"), "k": _("Key %s"), "t": _("Tenant %s")}
    return {
        kind + rest: found.get(kind + rest) or plain.get(kind, "%s") % rest
        for kind, rests in ids.items()
        for rest in rests
    }


def _pks(model: type[Model], texts: Iterable[str]) -> list[Any]:
    """Without those that cannot be a primary key of this model."""
    field, pks = model._meta.pk, []
    for text in texts:
        with contextlib.suppress(ValidationError):
            pks.append(field.to_python(text))
    return pks


def _tenants(subjects: list[str]) -> Iterator[tuple[str, str]]:
    """A tenant has no row of its own, so history remembers its name. The latest comes last."""
    yield from Quota.objects.filter(subject__in=subjects, name__gt="").values_list(
        "subject", "name"
    )
    seen: list[tuple[Any, ...]] = []
    for model in (Refusal, Usage):
        rows = model.objects.filter(subject__in=subjects, span__in=Span.values, name__gt="")
        seen += rows.values_list("subject", "name").annotate(last=Max("start"))
    for subject, name, _last in sorted(seen, key=lambda row: row[2]):
        yield subject, name
