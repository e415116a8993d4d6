"""What a run with no Redis on PATH says and returns."""

import os
import subprocess
import sys

from tests.support.site import ROOT

ON_BOTH_HOSTS = """
from ratelimits import limiter
from tests.conftest import *
from tests.conftest import _fresh, _shared_redis

def test_counts(host):
    assert [bool(limiter.hit("a", "1/day")) for _ in range(2)] == [True, False]
"""


def test_skips_are_explained_and_fail_only_ci(tmp_path):
    (tmp_path / "conftest.py").write_text(ON_BOTH_HOSTS)
    (tmp_path / "test_it.py").write_text("from conftest import test_counts")
    env = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(ROOT)}

    def run(fail_on_skip):
        command = [sys.executable, "-m", "pytest", "-ra", "--ds=tests.site.settings"]
        strictness = {"FAIL_ON_SKIP": fail_on_skip}
        return subprocess.run(
            command, cwd=tmp_path, env=env | strictness, capture_output=True, text=True
        )

    done = run("")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed, 1 skipped" in done.stdout
    assert "tested on the in-process host only" in done.stdout
    assert "needs redis-server or valkey-server on PATH" in done.stdout
    assert run("1").returncode == 1
