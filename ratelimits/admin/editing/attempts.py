"""One try at an edit: all of it is saved, or it is rolled back so that staff can be asked."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.http import HttpRequest, HttpResponseBase
from django.utils.translation import gettext as _

from ratelimits.models import Change, Submission
from ratelimits.models.changes import acting
from ratelimits.policy import audit
from ratelimits.policy.cache import database
from ratelimits.preview import Effect, State, effects
from ratelimits.views import submissions

AGREED = "_agreed"


class Held(Exception):
    """Nothing was saved. `shown` is context for the page that says why."""

    def __init__(self, **shown: Any) -> None:
        self.shown = shown


def agreement(found: Iterable[Effect]) -> str:
    """What a form sends back to say that staff have seen these effects."""
    gists = sorted({effect.gist for effect in found if effect.harmful and effect.gist})
    return hashlib.sha256(repr(gists).encode()).hexdigest()[:32] if gists else ""


@dataclass
class Attempt:
    request: HttpRequest
    submission: Submission
    changes: list[Change]  # recorded so far
    saved: bool = False

    def begin(self, only_accounts: Collection[int] | None) -> None:
        """Call this just before the first write, and `check` after the last."""
        self._only_accounts, self.before = only_accounts, State.read(only_accounts)

    def check(self) -> None:
        """Raises Held if the writes do harm that staff have not been shown."""
        found = effects(self.before, State.read(self._only_accounts)) if self.changes else []
        if agreement(found) not in ("", self.request.POST.get(AGREED)):
            raise Held(effects=found)
        self.saved = True

    def led_to(self, response: HttpResponseBase) -> None:
        self.submission.led_to = response.get("Location", "")
        self.submission.save()


@contextmanager
def attempt(request: HttpRequest) -> Iterator[Attempt]:
    """Raises Repeated, or Held. Unless the attempt passes its `check`, it is rolled back."""
    try:
        with acting(request.user), transaction.atomic(database()), audit.collecting() as changes:
            submissions.lock()
            made = Attempt(request, submissions.claim(request), changes)
            yield made
            if not made.saved:
                transaction.set_rollback(True, database())
    except ValidationError as error:
        raise Held(refusals=error.messages) from None
    except IntegrityError:
        message = _("Someone else saved a conflicting edit just now. Nothing was saved.")
        raise Held(refusals=[message]) from None
