import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)


@pytest.fixture
def line():
    """A line in the combined format, `at` seconds after NOON."""

    def write(at=0, client="203.0.113.7", request="GET /api/lookup/", status=200):
        time = f"{NOON + timedelta(seconds=at):%d/%b/%Y:%H:%M:%S %z}"
        return f'{client} - - [{time}] "{request} HTTP/1.1" {status} 12 "-" "curl/8.5.0"\n'

    return write


@pytest.fixture
def replay(db, tmp_path):
    """Replay lines or bytes on the plan "basic". Returns the JSON report, or else the text."""

    def run(log, *options, text=False, plan="basic"):
        path, out, run.stderr = tmp_path / "access.log", io.StringIO(), io.StringIO()
        path.write_bytes(log if isinstance(log, bytes) else "".join(log).encode())
        options = options if text else (*options, "--json")
        call_command(
            "ratelimits_replay", str(path), *options, plan=plan, stdout=out, stderr=run.stderr
        )
        return out.getvalue() if text else json.loads(out.getvalue())

    return run
