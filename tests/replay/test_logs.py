"""Logs as servers write them and people save them."""

import gzip
import io
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command

from ratelimits.replay.logs.entries import MAX_LINE, Entry
from ratelimits.replay.logs.layouts import parse
from ratelimits.replay.logs.records import Format
from tests.support.policy import make_plan

NOON = 1706702400
CHAIN = "6.6.6.6, 198.51.100.4"
NGINX = {
    "time_local": "31/Jan/2024:12:00:00 +0000",
    "remote_addr": "192.0.2.1",
    "request": "GET /a?b=c HTTP/1.1",
    "status": "200",
    "request_time": "0.004",
    "http_x_forwarded_for": CHAIN,
}
CADDY = {
    "ts": 1706702400.75,
    "msg": "handled request",
    "request": {
        "remote_ip": "10.0.0.1",
        "client_ip": "192.0.2.1",
        "method": "GET",
        "uri": "/a?b=c",
        "headers": {"X-Forwarded-For": [CHAIN]},
    },
    "status": 200,
}
TRAEFIK = {
    "ClientHost": "192.0.2.1",
    "DownstreamStatus": 200,
    "RequestMethod": "GET",
    "RequestPath": "/a?b=c",
    "StartUTC": "2024-01-31T12:00:00.123456789Z",
    "time": "2024-01-31T12:00:09Z",
    "request_X-Forwarded-For": CHAIN,
}
BALANCED = "2024-01-31T12:00:00.186641Z app/site/50dc6c49 192.0.2.1:2817 10.0.0.1:80"


@pytest.fixture(autouse=True)
def _plan(db):
    make_plan("2/minute")


@pytest.mark.parametrize(
    "text",
    [
        '192.0.2.1 - - [31/Jan/2024:12:00:00 +0000] "GET /a HTTP/1.1" 200 5',
        '192.0.2.1 - jo smith [31/Jan/2024:17:30:00 +0530] "GET /a?b=c HTTP/2.0" 200 - "-" "x"',
        '192.0.2.1 - - [1/FEB/2024:01:59:60.5 +14:00] "GET /a HTTP/1.1" 200 5',
        '192.0.2.1 - "" [31/Jan/2024:08:30:00 -0330] "GET /a" 200 5',
        'example.com:443 192.0.2.1 - - [31/Jan/2024:12:00:00 +0000] "GET /a HTTP/1.1" 200 5',
        r'192.0.2.1 - - [31/Jan/2024:12:00:00 +0000] "GET /a?q=\"x\" HTTP/1.1" 200 5 "-" "x" 0.02',
        '192.0.2.1 - - [31/Jan/2024:12:00:00 +0000] "GET /a HTTP/1.1" 200 5 "-" "cut sho',
        *(
            f'{start} [31/Jan/2024:12:00:00 +0000] "GET /a HTTP/1.1" 200 5'
            for start in (
                "example.com 192.0.2.1 - -",
                "localhost 192.0.2.1 - jo",
                "_ 192.0.2.1 - -",
                "10.0.0.1:80 192.0.2.1 - -",
                "192.0.2.1 example.com - -",
                "192.0.2.1 jo.smith -",
            )
        ),
        *map(json.dumps, (NGINX, CADDY, TRAEFIK)),
        json.dumps(CADDY | {"ts": 1706702400123}),
        '{"time_iso8601": "2024-01-31T13:00:00+01:00", "remote_addr": "192.0.2.1", '
        '"request_method": "GET", "request_uri": "/a?b", "status": 200}',
        f"h2 {BALANCED} 0.001 0.048 0.000 200 200 34 366 "
        '"GET https://example.com:443/a?b=c HTTP/2.0" "curl/8.5.0" - - arn:aws:x "Root=1-5"',
        f'{BALANCED} 0.00007 0.001 0.00005 200 200 0 29 "GET http://example.com:80/a HTTP/1.1" "-"',
    ],
)
def test_formats(text):
    assert parse(text) == Entry(NOON, "192.0.2.1", "GET", "/a", 200)


@pytest.mark.parametrize("record", [NGINX, CADDY, TRAEFIK])
def test_the_forwarded_client_in_json(record):
    assert parse(json.dumps(record), forwarded=True).client.strip() == "198.51.100.4"


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (r"%t %>s %a \"%r\" %D", '[31/Jan/2024:12:00:00 +0000] 200 192.0.2.1 "GET /a HTTP/1.1" 9'),
        ("%{sec}t|%h|%m|%U|%s", "1706702400|192.0.2.1|GET|/a|200"),
        (
            '$time_iso8601 ${status}% "$http_user_agent" $remote_addr $request_method $uri',
            '2024-01-31T13:00:00+01:00 200% "curl é" 192.0.2.1 GET /a',
        ),
        (
            '{"who":"$remote_addr","at":$msec,"what":"$request","code":$status}',
            '{"who":"192.0.2.1","at":1706702400.500,"what":"GET /a HTTP/1.1","code":200}',
        ),
    ],
)
def test_a_format_string(layout, text):
    assert Format(layout).parse(f"{text}\n", False) == Entry(NOON, "192.0.2.1", "GET", "/a", 200)


def test_two_addresses_at_the_start_need_a_format(replay, line):
    log = [f"10.0.0.1 {line(0, f'192.0.2.{n}')}" for n in range(3)]
    with pytest.raises(CommandError, match=r"two addresses.*--format"):
        replay(log)
    assert replay(log, "--format", '%A %h %l %u %t "%r" %s %b "-" "%{User-Agent}i"')["clients"] == 3
    with pytest.raises(CommandError, match="--format cannot be read"):
        replay(log, "--format", "%h %Y")
    with pytest.raises(CommandError, match="not in the format that --format gives"):
        replay(log, "--format", "%h %t")


def test_odd_json_is_skipped_with_its_cause(replay):
    odd = [{"status": "OK"}, {"time_local": 1e99}, {"request": {"headers": 1}}, {"request": "-"}]
    log = [json.dumps(NGINX | change) + "\n" for change in ({}, *odd)] + ['{"a": ' * 9000]
    assert [row["cause"] for row in replay(log)["skipped_lines"]] == [
        "the status is not a number",
        "not a real date and time",
        *["no field for the path, such as request_uri"] * 2,
        "not valid JSON",
    ]


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda log: gzip.compress(log[:50]) + gzip.compress(log[50:]),
        lambda log: b"\xef\xbb\xbf" + log,
        lambda log: log.replace(b"\n", b"\r\n\r\n"),
        lambda log: log.replace(b"curl", b"\xff\xfe"),
        lambda log: log.replace(b"curl", b"x" * 3 * MAX_LINE),
        bytes.strip,
    ],
)
def test_however_it_was_saved(replay, line, save):
    report = replay(save(line().encode() * 3))
    assert (report["requests"], report["refused"], report["skipped"]) == (3, 1, 0)


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_stdin_beside_a_file(replay, line, monkeypatch, save):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(save(line().encode() * 2))))
    assert replay([line()] * 2, "-")["refused"] == 2


def test_unreadable_lines_are_counted_and_named(replay, line):
    log = [line(), "\n", line()[:40] + "\n", line().replace("31/Jan", "31/Feb")]
    log += [line().replace("GET /api/lookup/ HTTP/1.1", r"\x16\x03"), line(0, "-")]
    report = replay(log)
    assert (report["requests"], report["skipped"]) == (1, 4)
    assert [(row["line"], row["cause"][:10]) for row in report["skipped_lines"]] == [
        (3, "not in a k"),
        (4, "not a real"),
        (5, "no HTTP re"),
        (6, "the client"),
    ]
    text = replay([line()] + ["junk\n"] * 150, text=True)
    assert "access.log, line 101: not in a known format\n  and 50 more" in text


@pytest.mark.parametrize("text", [True, False])
def test_no_text_of_a_line_reaches_the_terminal(replay, line, text):
    odd = "rl_hunter2\x1b[2J"
    log = [line(0, request=f"GET /{odd}?key={odd}")] * 3 + [line(0, odd), f"{odd}\n"]
    log += [line().replace("- - ", "- rl_hunter2 "), line(0, "rl_hunter2")]
    printed = str(replay(log, text=text)) + replay.stderr.getvalue()
    assert "203.0.113.7" in printed
    assert "hunter2" not in printed
    assert "\x1b" not in printed


def test_clients_behind_a_proxy(replay, line):
    log = [f'{line(0, "10.0.0.1").strip()} "6.6.6.6, 192.0.2.{n}"\n' for n in range(3)]
    assert replay(log)["refused"] == 1
    report = replay([*log, line()], "--forwarded")
    assert (report["clients"], report["refused"], report["skipped"]) == (3, 0, 1)


def test_progress_goes_to_stderr(replay, line):
    replay([line()] * 3)
    assert replay.stderr.getvalue() == "Read 3 lines\nReplayed 3 of 3 requests\n"
    replay([line()], "--verbosity=0")
    assert replay.stderr.getvalue() == ""


def test_top_bounds_the_list_of_clients(replay, line):
    log = [line(0, f"192.0.2.{n}") for n in range(25)] * 3
    assert len(replay(log)["by_client"]) == 20
    assert len(replay(log, "--top=0")["by_client"]) == 25


def test_errors_name_their_cause(replay, line):
    assert replay(b"", plan=" Basic ")["requests"] == 0
    with pytest.raises(CommandError, match=r"No plan has the slug 'gold'\. The plans are: basic"):
        replay([line()], plan="gold")
    with pytest.raises(CommandError, match="line 1: no field for the path, such as request_uri"):
        replay(['{"remote_addr": "192.0.2.1"}\n'])
    with pytest.raises(CommandError, match="gzip data is damaged or cut short"):
        replay(gzip.compress(line().encode() * 50)[:-10])
    with pytest.raises(CommandError, match=r"Cannot read missing\.log: No such file"):
        replay([line()], "missing.log")


def test_the_example_in_the_docs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/replay.md").read_text()
    log, session = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    command, printed = session.split("\n", 1)
    monkeypatch.chdir(tmp_path)
    Path("access.log").write_text(log)
    call_command("loaddata", "ratelimits_starter", verbosity=0)
    call_command(*shlex.split(command.removeprefix("$ python manage.py ")))
    assert capsys.readouterr().out == printed


def test_a_report_with_nothing_counted_says_why(replay, line, configure):
    configure(PATHS=["/v2/"])
    assert 'outside RATELIMITS["PATHS"]' in replay([line(request="GET /plain/")], text=True)
    assert "The log is empty." in replay(b"", text=True)
