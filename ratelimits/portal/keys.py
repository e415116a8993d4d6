"""The account's keys. Any member sees them, and a manager changes them."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import conf
from ratelimits.core.grants import keys
from ratelimits.core.grants.rights import Grant
from ratelimits.models import APIKey
from ratelimits.models.base import read_networks
from ratelimits.portal import meters
from ratelimits.portal.forms import CapForm, IssueForm, RotateForm, SecretForm
from ratelimits.portal.pages import page, show
from ratelimits.views import submissions

_PER_PAGE = 50


@page()
def index(request: HttpRequest, grant: Grant) -> HttpResponse:
    active, ended = keys.active(grant), "ended" in request.GET
    listed = grant.keys.exclude(pk__in=active.values("pk")) if ended else active
    rows = Paginator(listed, _PER_PAGE).get_page(request.GET.get("page"))
    return show(request, grant, "keys/index", _("API keys"), keys=rows, ended=ended)


@page("GET", "HEAD", "POST")
def detail(request: HttpRequest, grant: Grant, pk: int) -> HttpResponse:
    """A POST adds a cap."""
    key, form = get_object_or_404(grant.keys, pk=pk), CapForm(grant, _posted(request))
    if form.is_bound:
        grant.check_change(key)
    if form.is_valid():
        try:
            keys.add_cap(grant, key, form.cap)
        except keys.Conflict as conflict:
            form.add_error(None, str(conflict))
        else:
            return _back_to(request, key, messages.SUCCESS, _("The cap is set."))
    return show(
        request,
        grant,
        "keys/detail",
        key.name,
        key=key,
        networks=read_networks(key.networks),  # without the comments that staff may have left
        caps=meters.caps_of(key),
        form=form,
        why_not_rotate=_why_not_rotate(grant, key),
    )


@page("POST")
def remove_cap(request: HttpRequest, grant: Grant, pk: int, cap_id: int) -> HttpResponse:
    key = get_object_or_404(grant.keys, pk=pk)
    try:
        keys.remove_cap(grant, key, cap_id)
    except keys.Conflict as conflict:
        return _back_to(request, key, messages.ERROR, str(conflict))
    return _back_to(request, key, messages.SUCCESS, _("The key no longer has that cap."))


@page("GET", "HEAD", "POST")
def issue(request: HttpRequest, grant: Grant) -> HttpResponse:
    grant.check_manage()
    form = IssueForm(grant, _posted(request))
    issued = _make_key(request, form, lambda seed: keys.issue(grant, form.key, seed=seed))
    return issued or show(request, grant, "keys/issue", _("Issue a key"), form=form)


@page("GET", "HEAD", "POST")
def rotate(request: HttpRequest, grant: Grant, pk: int) -> HttpResponse:
    key, form = get_object_or_404(grant.keys, pk=pk), RotateForm(grant, _posted(request))
    grant.check_rotate(key)
    rotated = _make_key(
        request, form, lambda seed: keys.rotate(grant, key, form.cleaned_data["overlap"], seed)
    )
    title = _("Rotate %s") % key.name
    return rotated or show(request, grant, "keys/rotate", title, key=key, form=form)


@page("GET", "HEAD", "POST")
def revoke(request: HttpRequest, grant: Grant, pk: int) -> HttpResponse:
    key = get_object_or_404(grant.keys, pk=pk)
    grant.check_change(key)
    if request.method != "POST":
        return show(request, grant, "keys/revoke", _("Revoke %s") % key.name, key=key)
    keys.revoke(grant, key)
    return _back_to(request, key, messages.SUCCESS, _("The key is revoked."))


@sensitive_variables()
def _make_key(
    request: HttpRequest, form: SecretForm, make: Callable[[str], object]
) -> HttpResponse | None:
    """Call `make` with the form's seed unless that has been done, and show the secret."""
    if not form.is_valid():
        return None
    try:
        with keys.turn(form.grant):
            if submissions.issued_key(request)[0] is None:
                make(submissions.seed(request))
            key, secret = submissions.issued_key(request)
    except keys.Conflict as conflict:
        form.add_error(None, str(conflict))
        return None
    assert key
    if not (secret and key.is_active):
        text = _("That form has already issued this key, whose secret cannot be shown again.")
        return _back_to(request, key, messages.WARNING, text)
    facts = {"key": key, "secret": secret, "header": conf().API_KEY_HEADER}
    return show(request, form.grant, "keys/secret", _("Copy the key now"), **facts)


def _why_not_rotate(grant: Grant, key: APIKey) -> str:
    try:
        grant.check_rotate(key)
    except PermissionDenied as error:
        return str(error)
    return _("This key has been rotated already.") if key.rotated_at else ""


def _posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def _back_to(request: HttpRequest, key: APIKey, level: int, text: str) -> HttpResponse:
    messages.add_message(request, level, text, fail_silently=True)
    here = request.resolver_match.namespace if request.resolver_match else ""
    return redirect(reverse(f"{here}:key", args=[key.pk]))
