"""A form that is sent twice acts once.

Each showing of a form carries a random token. Acting on it stores a digest of that token and of
what was typed, in the same transaction, and a second request with that digest finds it there.
"""

import hashlib
import json
import secrets
from datetime import timedelta

from django.db import IntegrityError, transaction
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.models import APIKey, Submission, tokens
from ratelimits.policy.cache import database

TOKEN = "_token"
BUTTONS = ("_save", "_continue", "_addanother")
TWICE = _("That form was sent twice. It was acted on once.")
SECRET_SHOWN_FOR = timedelta(minutes=1)  # to a form that is sent again
_KEPT = timedelta(days=30)


class Repeated(Exception):
    def __init__(self, first: Submission) -> None:
        self.first = first


def new_token() -> str:
    return secrets.token_hex(32)


@sensitive_variables()
def seed(request: HttpRequest) -> str:
    """The same when one form is sent again, and known only to its browser. Empty with no token."""
    if not request.POST.get(TOKEN):
        return ""
    typed = {k: v for k, v in request.POST.lists() if k not in (*BUTTONS, "csrfmiddlewaretoken")}
    sent = json.dumps([str(request.user.pk), request.path, typed], sort_keys=True)
    return hashlib.sha256(sent.encode()).hexdigest()


@sensitive_variables()
def issued_key(request: HttpRequest) -> tuple[APIKey | None, str]:
    """The key that this form has issued already, if any, and for a minute its secret.

    After a double click a browser shows only the second answer, so that needs the secret too. It is
    stored nowhere, and is worked out again from the form's own random token.
    """
    secret = tokens.generate(seed(request))
    key = APIKey.objects.filter(digest=tokens.digest(secret)).first()
    return key, secret if key and timezone.now() - key.created_at < SECRET_SHOWN_FOR else ""


def claim(request: HttpRequest) -> Submission:
    """Raises Repeated. A rollback gives the claim up."""
    digest = hashlib.sha256((seed(request) or new_token()).encode()).hexdigest()
    submissions = Submission.objects.all()
    submissions.filter(at__lt=timezone.now() - _KEPT).exclude(digest=Submission.LOCK).delete()
    try:
        with transaction.atomic(database()):
            return submissions.create(digest=digest)
    except IntegrityError:
        raise Repeated(submissions.get(digest=digest)) from None


def lock() -> None:
    """Keep other staff's edits waiting until this transaction ends."""
    # An UPDATE, since SQLite has no SELECT FOR UPDATE.
    if not Submission.objects.filter(digest=Submission.LOCK).update(at=timezone.now()):
        Submission.objects.create(digest=Submission.LOCK)  # it has been deleted since `migrate`
