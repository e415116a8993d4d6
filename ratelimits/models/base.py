"""What policy rows share: `save()` refuses a row that cannot work, and typed lists are read."""

import ipaddress
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxLengthValidator
from django.db import models
from django.utils.translation import gettext as _

from ratelimits.engine.rates import InvalidRate, Rate

M = TypeVar("M", bound=models.Model)
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
MAX_NETWORKS = 200_000

# Quotes, brackets and invisible marks become spaces, and typographic dashes plain ones.
_DECORATION = str.maketrans(
    dict.fromkeys("\"'[]\u2018\u2019\u201c\u201d\u200b\u200e\u200f\ufeff", " ")
    | dict.fromkeys("\u2010\u2011\u2013\u2014", "-")
)
# A semicolon starts a comment unless what follows begins like an address.
_COMMENT = re.compile(r"#|//|^```|;(?! ?(?:[;,]|\d+\.|[\da-fA-F]{0,4}:))")
_BEFORE_MASK = re.compile(r"(?<=\d) (?:netmask |mask )?(?=255\.\d|0\.\d+\.\d+\.[1-9])")


class Checked(models.Model):
    class Meta:
        abstract = True

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.full_clean()
        super().save(*args, **kwargs)

    def check_alone(self) -> None:
        """What can be checked with no other row at hand. Raises ValidationError."""
        self.clean_fields({field.name for field in self._meta.fields if field.is_relation})

    def problem(self) -> str | None:
        """For a row that has not been through `save()`: a sentence that says why it cannot work."""
        try:
            self.check_alone()
        except ValidationError as error:
            words = {"kind": self._meta.verbose_name, "why": " ".join(error.messages)}
            words |= {"row": str(self)[:100], "id": self.pk or _("new")}
            return _('The %(kind)s "%(row)s" (%(id)s) cannot be enforced. %(why)s') % words
        return None


class ByName(models.Manager[M]):
    def get_by_natural_key(self, name: str) -> M:
        return self.get(name=name)


class BySlug(models.Manager[M]):
    def get_by_natural_key(self, slug: str) -> M:
        return self.get(slug=slug)


def validate_paced_rate(text: str) -> None:
    try:
        rate = Rate.parse(text)
    except InvalidRate as error:
        raise ValidationError(str(error)) from None
    if not (rate.period and rate.amount):
        raise ValidationError(_('Give an amount above 0 and a period, such as "10/minute".'))


def read_scopes(given: str | Iterable[str]) -> list[str]:
    """Scopes from a list, or from text with commas or spaces between them."""
    text = given if isinstance(given, str) else " ".join(map(str, given))
    scopes = sorted(set(re.findall(r"[^\s,;]+", text.translate(_DECORATION).lower())))
    if len(scopes) > 100:
        raise ValidationError(_("There can be at most 100 scopes."))
    for scope in scopes:
        if not re.fullmatch(r"[\w:./-]{1,100}", scope, re.ASCII):
            message = _('"%(scope)s" is not a scope. Use letters, digits and : . / - _')
            raise ValidationError(message % {"scope": scope[:100]})
    return scopes


def read_networks(given: str | Iterable[str]) -> list[Network]:
    """Networks from a pasted list: addresses, CIDR blocks or ranges, with # or ; comments."""
    networks = list(itertools.islice(each_network(given), MAX_NETWORKS + 1))
    if len(networks) > MAX_NETWORKS:
        raise ValidationError(_("A list can hold at most 200,000 networks."))
    return networks


def each_network(given: str | Iterable[str]) -> Iterator[Network]:
    for number, line in enumerate(given.splitlines() if isinstance(given, str) else given, 1):
        text = " ".join(str(line).translate(_DECORATION).split())
        text = _COMMENT.split(text, maxsplit=1)[0].removeprefix("- ").removeprefix("* ")
        text = re.sub(r" ?([-/]) ?", r"\1", text.replace(" to ", "-"))
        for entry in re.findall(r"[^ ,;]+", _BEFORE_MASK.sub("/", text)):
            try:
                yield from _networks(entry)
            except (ValueError, TypeError):
                message = _(
                    'Line %(line)d: "%(entry)s" is not an address or a network. Write it like '
                    "203.0.113.7, 203.0.113.0/24 or 2001:db8::/32, and start comments with #."
                )
                raise ValidationError(message % {"line": number, "entry": entry[:60]}) from None


def _networks(entry: str) -> Iterable[Network]:
    if entry.endswith(".*") and re.fullmatch(r"(\d+\.)+\*(\.\*)*", entry):
        entry = f"{entry.replace('*', '0')}/{32 - 8 * entry.count('*')}"
    if "-" in entry:
        first, last = map(ipaddress.ip_address, entry.split("-"))
        return map(_unmapped, ipaddress.summarize_address_range(first, last))
    return [_unmapped(ipaddress.ip_network(entry, strict=False))]


def _unmapped(network: Network) -> Network:
    """A client at ::ffff:192.0.2.1 is taken for 192.0.2.1, so a list must be too."""
    if network.version == 6 and (address := network.network_address.ipv4_mapped):
        return ipaddress.IPv4Network((address, network.prefixlen - 96))
    return network


class ScopesField(models.JSONField):
    """A list of scopes, which may also be given as text."""

    empty_values = ()  # so that None and "" are cleaned too

    def clean(self, value: Any, model_instance: models.Model | None) -> Any:
        return super().clean(read_scopes(value or ""), model_instance)


class NetworksField(models.TextField):
    """Networks, kept as they were pasted so that comments stay. May also be given as a list."""

    empty_values = ()

    def clean(self, value: Any, model_instance: models.Model | None) -> Any:
        lines = value.splitlines() if isinstance(value, str) else map(str, value or ())
        text = "\n".join(lines)
        if self.max_length:
            MaxLengthValidator(self.max_length)(text)
        read_networks(text)
        return super().clean(text, model_instance)
