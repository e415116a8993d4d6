"""The response to a refused request: JSON, or a page for a browser."""

import functools
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse
from django.template import TemplateDoesNotExist, loader
from django.utils.module_loading import import_string

from ratelimits.conf import conf
from ratelimits.engine import io
from ratelimits.gate import captcha
from ratelimits.gate.refusals import Refusal

_encode = DjangoJSONEncoder(separators=(",", ":")).encode


def standard_body(code: str, message: str, retry_after: int | None) -> dict[str, Any]:
    return {"error": {"code": code, "message": message, "retry_after": retry_after}}


@functools.lru_cache(maxsize=1024)
def _standard_json(code: str, message: str, retry_after: int | None) -> bytes:
    return _encode(standard_body(code, message, retry_after)).encode()


def body(request: HttpRequest, refusal: Refusal) -> Any:
    if path := conf().REFUSAL_BODY:
        return import_string(path)(request, refusal)
    return standard_body(refusal.code, refusal.message, refusal.retry_after)


async def answer(aio: bool, request: HttpRequest, refusal: Refusal) -> HttpResponse:
    """`settle.finish` adds the headers."""
    accept = request.META.get("HTTP_ACCEPT", "")
    html = "text/html" in accept and "json" not in accept.partition("text/html")[0]
    response: Any = await io.blocking(aio, _page, request, refusal) if html else None
    if response is None:
        if conf().REFUSAL_BODY:
            data = await io.blocking(aio, body, request, refusal)
            content = _encode(data).encode()
        else:
            data = standard_body(refusal.code, refusal.message, refusal.retry_after)
            content = _standard_json(refusal.code, refusal.message, refusal.retry_after)
        response = HttpResponse(content, "application/json", refusal.status)
        response.data = data  # as on DRF's responses
    response.refusal = refusal
    return response  # type: ignore[no-any-return]


def _page(request: HttpRequest, refusal: Refusal) -> HttpResponse | None:
    try:
        template = loader.get_template("ratelimits/refused.html")
    except TemplateDoesNotExist:  # an API with no templates at all
        return None
    context = {"refusal": refusal, "captcha": refusal.captcha and captcha.form_for(request)}
    return HttpResponse(template.render(context, request), status=refusal.status)
