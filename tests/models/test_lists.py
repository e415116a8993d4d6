"""Networks and scopes, as people paste them."""

import pytest
from django.core.exceptions import ValidationError

from ratelimits.models import base
from ratelimits.models.base import read_networks, read_scopes

BOTH = ["203.0.113.7/32", "198.51.100.0/24"]


@pytest.mark.parametrize(
    "pasted",
    [
        "203.0.113.7\n198.51.100.0/24",
        "\ufeff203.0.113.7\u200b\r\n\r\n\t198.51.100.0 / 24\u00a0\r\n",
        "203.0.113.7, 198.51.100.0/24,",
        "203.0.113.7;;198.51.100.0/24;",
        '["203.0.113.7", "198.51.100.0/24"]',
        "“203.0.113.7”; “198.51.100.0/24”",
        "```text\n- 203.0.113.7\n* 198.51.100.0/24\n```",
        "; Added: 2031-01-15\n203.0.113.7 ; bad actor\n198.51.100.0/24 ; 2031 feed, 10.0.0.1",
        "# office\n203.0.113.7 # was 10.0.0.1\n198.51.100.0/24 // VPN",
        "203.0.113.7 255.255.255.255\n198.51.100.0 netmask 255.255.255.0",
        "203.0.113.7\n198.51.100.0 0.0.0.255",
        "203.0.113.7 198.51.100.*",
        "203.0.113.7 198.51.100.9/24",
        "203.0.113.7\n198.51.100.0 \u2013 198.51.100.255",
        "203.0.113.7\n198.51.100.0 to 198.51.100.255",
        "::ffff:203.0.113.7 ::FFFF:198.51.100.0/120",
        ["203.0.113.7", "198.51.100.0/24"],
    ],
)
def test_a_pasted_list_reads_as_meant(pasted):
    assert list(map(str, read_networks(pasted))) == BOTH


def test_ipv6_after_a_semicolon_is_no_comment():
    read = read_networks("::1; fe80::/10;[2001:DB8::1]; ::/0")

    assert list(map(str, read)) == ["::1/128", "fe80::/10", "2001:db8::1/128", "::/0"]


@pytest.mark.parametrize(
    "line",
    [
        *("10.0.0", "10.0.0.256", "010.0.0.1", "10.0.0.0/33", "10.0.0.1:80", "10.*.0.*", "*"),
        *(
            "10.0.0.9-10.0.0.1",
            "10.0.0.1-::1",
            "10.0.0.1-9",
            "10.0.0.1; 10.0.0",
            "10.0.0.0 255.0.255.0",
        ),
        *("example.com", "http://10.0.0.1", "deny 10.0.0.1;", "ip,remarks"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_line(line):
    with pytest.raises(ValidationError, match=r"Line 2: .* is not an address"):
        read_networks(f"10.0.0.1\n{line}")


def test_a_list_past_the_limit_is_refused_without_reading_the_rest(monkeypatch):
    monkeypatch.setattr(base, "MAX_NETWORKS", 2)

    assert len(read_networks("::1 ::2")) == 2
    with pytest.raises(ValidationError, match="at most"):
        read_networks("::1 ::2 ::3 nonsense")


@pytest.mark.parametrize("typed", ["b:x a", " A,\nB:X; a ", '["a", "b:x"]', ["b:x", "a"]])
def test_scopes_read_as_meant(typed):
    assert read_scopes(typed) == ["a", "b:x"]
