"""The response that stands in for the view's: to a refused request, or to a preflight."""

import functools
from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import async_to_sync
from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.template import TemplateDoesNotExist, loader
from django.utils.module_loading import import_string

from ratelimits.conf import conf
from ratelimits.core.admission import Admission
from ratelimits.core.refusals import Exceeded, Refusal
from ratelimits.engine import io
from ratelimits.http.admit import is_preflight
from ratelimits.http.site.functions import call_site
from ratelimits.http.site.views import options_of, view_class
from ratelimits.logins import captcha

_encode = DjangoJSONEncoder(separators=(",", ":")).encode


def standard_body(
    code: str, message: str, retry_after: int | None, exceeded: Exceeded | None = None
) -> dict[str, Any]:
    limit = exceeded._asdict() if exceeded else {}
    return {"error": {"code": code, "message": message, "retry_after": retry_after, **limit}}


@functools.lru_cache(maxsize=1024)
def _standard_json(*said: Any) -> bytes:
    return _encode(standard_body(*said)).encode()


async def body(aio: bool, request: HttpRequest, refusal: Refusal) -> Any:
    """REFUSAL_BODY's, or else the standard one: a fault in that function must not cause a 500."""
    if path := conf().REFUSAL_BODY:
        own = import_string(path)

        @functools.wraps(own)
        def checked(request: HttpRequest) -> Any:
            data = (async_to_sync(own) if iscoroutinefunction(own) else own)(request, refusal)
            _encode(data)
            return data

        if (data := await call_site(aio, checked, request)) is not None:
            return data
    return standard_body(refusal.code, refusal.message, refusal.retry_after, refusal.exceeded)


async def instead_of_view(
    aio: bool, request: HttpRequest, admission: Admission, view: Any
) -> HttpResponse | None:
    """The response to send in place of the view's, or None if the view may run.

    A preflight is free, and a function view may do its usual work whatever the method. So one gets
    an empty response there, unless the view is marked with `answers_preflights`.
    """
    if admission.refusal:
        return await answer(aio, request, admission.refusal)
    if admission.caller or admission.route.free:  # it was checked, or needs no check
        return None
    if not (conf().ENABLED or admission.route.takes_keys):
        return None
    view = request.resolver_match.func if request.resolver_match else view
    answers = view_class(view) or any(o.answers_preflights for o in options_of(view, "OPTIONS"))
    return None if answers or not is_preflight(request) else HttpResponse()


async def answer(aio: bool, request: HttpRequest, refusal: Refusal) -> HttpResponse:
    """JSON, or a page for a browser. `finish` adds the headers."""
    response: Any = await io.blocking(aio, _page, request, refusal) if wants_page(request) else None
    if response is None:
        if conf().REFUSAL_BODY:
            data = await body(aio, request, refusal)
            content = _encode(data).encode()
        else:
            said = (refusal.code, refusal.message, refusal.retry_after, refusal.exceeded)
            data, content = standard_body(*said), _standard_json(*said)
        response = HttpResponse(content, "application/json", refusal.status)
        response.data = data  # as on DRF's responses
    response.refusal = refusal
    return response  # type: ignore[no-any-return]


def wants_page(request: HttpRequest) -> bool:
    """Whether it asks for HTML ahead of JSON, as a browser does."""
    accept: str = request.META.get("HTTP_ACCEPT", "")
    return "text/html" in accept and "json" not in accept.partition("text/html")[0]


def _page(request: HttpRequest, refusal: Refusal) -> HttpResponse | None:
    try:
        template = loader.get_template("ratelimits/refused.html")
    except TemplateDoesNotExist:  # an API with no templates at all
        return None
    context = {"refusal": refusal, "captcha": refusal.captcha and captcha.form_for(request.POST)}
    return HttpResponse(template.render(context, request), status=refusal.status)


def refusal_in(result: Any) -> Refusal | None:
    """The refusal that an exception carries, or that a response was made of."""
    refusal = getattr(result, "refusal", None)
    return refusal if isinstance(refusal, Refusal) else _in_detail(result)


def _in_detail(response: Any) -> Refusal | None:
    """The refusal in a DRF error response, if its handler has kept the exception's `detail`."""
    data = getattr(response, "data", None) if getattr(response, "exception", False) else None
    return getattr(data.get("detail"), "refusal", None) if isinstance(data, dict) else None


async def reshape(
    aio: bool, request: HttpRequest, refusal: Refusal, response: Any
) -> HttpResponseBase:
    """Give a refusal its usual body, unless the site's own exception handler has shaped it."""
    if hasattr(response, "refusal"):
        return response  # type: ignore[no-any-return]
    handled = getattr(response, "exception", False) and refusal.raised
    has_detail = _in_detail(response) is not None and response.status_code == refusal.status
    if not handled or (has_detail and len(response.data) == 1):
        usual = await answer(aio, request, refusal)
        for name, value in response.items():
            if name.lower().startswith("access-control-") or (
                handled and not name.lower().startswith("content-")
            ):
                usual[name] = value
        return usual
    if has_detail and isinstance(extra := await body(aio, request, refusal), dict):
        response.data = extra | response.data
        if response.is_rendered:
            await io.blocking(aio, _render_again, response)
    response.refusal = refusal
    return response  # type: ignore[no-any-return]


def _render_again(response: Any) -> None:
    response.content = response.rendered_content
    if "Content-Length" in response:
        response["Content-Length"] = len(response.content)
