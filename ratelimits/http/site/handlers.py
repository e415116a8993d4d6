"""The site's own function behind a view that DRF's `api_view` or django-ninja has made.

Its decorators must be known before it runs. Both packages keep it only in the closure of a function
of theirs, so this is the one place that opens one, and it opens no other.
"""

from typing import Any

from django.urls import ResolverMatch


def _enclosed(function: Any, made_in: str) -> Any:
    """The one value that a function from that module closes over, or None for any other."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    cells = list(getattr(function, "__closure__", None) or ())
    return cells[0].cell_contents if len(cells) == 1 and function.__module__ == made_in else None


def api_view_function(handler: Any) -> Any:
    """Given a method of a view's class."""
    return _enclosed(handler, "rest_framework.decorators")


def ninja_operation(func: Any, method: str) -> Any:
    return next((each for each in _operations(func) if method in each.methods), None)


def _operations(func: Any) -> list[Any]:
    """One view serves all the operations at its path."""
    return getattr(_enclosed(func, "ninja.operation"), "operations", [])


def name_by_method(match: ResolverMatch, method: str) -> str:
    """django-ninja gives each operation at a path a URL of its own, in order, and Django always
    finds the first. This is the name of the one that will run. Empty for any other view."""
    if not (match.tried and (operation := ninja_operation(match.func, method))):
        return ""
    operations = _operations(match.func)
    beside = (url for outer in match.tried[-1][-2:-1] for url in outer.url_patterns)
    urls = (url for url in beside if _operations(getattr(url, "callback", None)) is operations)
    names = (url.name for url, each in zip(urls, operations, strict=False) if each is operation)
    return next((":".join([*match.namespaces, name]) for name in names), "")
