"""Wrapping one function of another package."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import conf


class Patch(NamedTuple):
    owner: str  # a module, or "module:Class"
    name: str
    wrapper: Callable[..., Any]  # called with the original, and then its arguments
    always: bool = False  # even while ENABLED is false
    at_start: bool = True  # or else whatever needs it installs it
    has_secrets: bool = False  # in its arguments, which an error report must not show

    def target(self) -> Any:
        """None if a new version of the package has moved it."""
        try:
            return getattr(pkgutil.resolve_name(self.owner), self.name)
        except (ImportError, AttributeError):
            return None

    def is_installed(self) -> bool:
        return hasattr(self.target(), "ratelimits_patch")

    def install(self) -> None:
        original, wrapper = self.target(), self.wrapper
        if original is None or self.is_installed():
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not (self.always or conf().ENABLED):
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        patched.ratelimits_patch = True  # type: ignore[attr-defined]
        replacement = sensitive_variables()(patched) if self.has_secrets else patched
        setattr(pkgutil.resolve_name(self.owner), self.name, replacement)
