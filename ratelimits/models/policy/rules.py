"""Who is let past the limits or kept out: by a rule from staff, or by an automatic ban."""

import contextlib
import ipaddress
import re
from typing import ClassVar, Self

from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.base import ByName, Checked, NetworksField, each_network
from ratelimits.models.customers.accounts import Account

MAX_USER_AGENTS = 2000
_SHORT_PREFIX = re.compile(r"(?<![\w.:])[\da-fA-F.:]{2,45} ?/ ?1?\d(?![\d.])")
_SLIP = {4: 8, 6: 16}  # for each IP version, the shortest prefix that is taken as it is typed


def _slip_in(networks: str) -> dict[str, object] | None:
    """An address with so short a prefix that a digit is probably missing: /2 for /24."""
    for typed in _SHORT_PREFIX.findall(re.sub(r"(#|//).*", "", networks)):
        with contextlib.suppress(ValueError):  # the field reports it
            address = ipaddress.ip_interface(typed.replace(" ", ""))
            network = address.network
            if address.ip != network.network_address and network.prefixlen < _SLIP[address.version]:
                return {"typed": typed, "network": network}
    return None


class Rule(Checked):
    class Action(models.TextChoices):
        ALLOW = "allow", _("Allow: no limits")
        BLOCK = "block", _("Block: 403")

    name = models.CharField(_("name"), max_length=100, unique=True)
    action = models.CharField(_("action"), max_length=5, choices=Action, default=Action.BLOCK)
    networks = NetworksField(
        _("networks"),
        blank=True,
        help_text=_("Paste addresses, networks or ranges. Comments start with #."),
    )
    account = models.ForeignKey(
        Account, models.CASCADE, "rules", verbose_name=_("account"), null=True, blank=True
    )
    user_agents = models.TextField(
        _("user agents"),
        blank=True,
        help_text=_(
            "One a line, found anywhere in the header, in any case. * stands for anything."
        ),
    )
    expires_at = models.DateTimeField(
        _("expires"), null=True, blank=True, help_text=_("Empty for never.")
    )
    reason = models.CharField(_("reason"), max_length=300, blank=True)

    objects: ClassVar[ByName[Self]] = ByName()

    class Meta:
        verbose_name = _("allow or block rule")
        verbose_name_plural = _("allow and block rules")
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    def natural_key(self) -> tuple[str]:
        return (self.name,)

    natural_key.dependencies = ["ratelimits.account"]  # type: ignore[attr-defined]

    @property
    def patterns(self) -> list[str]:
        lines = (line.strip().lower() for line in self.user_agents.splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    def clean(self) -> None:
        patterns = self.patterns
        if patterns and self.action == self.Action.ALLOW:
            message = _("Anyone can send any user agent, so one can block but never allow.")
            raise ValidationError({"user_agents": message})
        if len(patterns) > MAX_USER_AGENTS:
            raise ValidationError({"user_agents": _("A rule can hold at most 2,000 user agents.")})
        if any(not pattern.strip("* ") for pattern in patterns):
            raise ValidationError({"user_agents": _("A lone * would block everyone.")})
        if slip := _slip_in(str(self.networks)):
            message = _(
                '"%(typed)s" covers all of %(network)s. If you mean that, write it so. '
                "For one address, leave out the slash and the number."
            )
            raise ValidationError({"networks": message % slip})
        if not (patterns or self.account_id or self._has_networks()):
            raise ValidationError(_("Give networks, an account or user agents."))

    def _has_networks(self) -> bool:
        try:
            return next(each_network(self.networks or ""), None) is not None
        except ValidationError:
            return True  # the field reports it


class Ban(models.Model):
    """An automatic ban, or the visible trace of a login lockout, which Redis enforces."""

    class Kind(models.TextChoices):
        BAN = "ban", _("Banned address")
        ADDRESS = "address", _("Address locked out of logins")
        NAME = "name", _("Name locked out of logins")
        BROWSER = "browser", _("Known browser locked out of logins")
        NETWORK = "network", _("IPv6 network locked out of logins")
        PROXY = "proxy", _("Untrusted proxy locked out of logins")
        KEYS = "keys", _("Too many bad keys or tokens")

    kind = models.CharField(_("kind"), max_length=10, choices=Kind)
    subject = models.CharField(max_length=100)
    label = models.CharField(_("who"), max_length=200)
    # The other subjects of the attempt that was locked out: its name, address or browser.
    related = models.JSONField(default=list, db_default=[], editable=False)
    created_at = models.DateTimeField(_("since"), default=timezone.now)
    expires_at = models.DateTimeField(_("until"), db_index=True)

    class Meta:
        verbose_name = _("ban or lockout")
        verbose_name_plural = _("bans and lockouts")
        ordering = ("-created_at",)
        default_permissions = ("view", "delete")
        constraints = (
            models.UniqueConstraint(fields=("kind", "subject"), name="ratelimits_one_ban"),
        )

    def __str__(self) -> str:
        return self.label
