"""A folder and a shell to type the docs' commands into, with this Python first on PATH."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program} on PATH")


class Shell:
    """Use it in a `with` block, which stops whatever `start` started."""

    def __init__(self, folder, **env):
        need("bash", "curl")
        self.folder, self.processes = Path(folder), []
        ours = ("DJANGO_SETTINGS_MODULE", "REDIS_URL")
        self.env = {name: value for name, value in os.environ.items() if name not in ours}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env |= {"no_proxy": "127.0.0.1", **{name: str(v) for name, v in env.items()}}

    def run(self, script, check=True):
        """Return what it printed, on either stream. With `check` false, it has to fail."""
        process = self._open(script, subprocess.PIPE)
        output = process.communicate(timeout=300)[0]
        assert bool(process.returncode) != check, output
        return output

    def start(self, script):
        """Run in the background. `.log` is the file that it prints to."""
        log = self.folder / f"output-{len(self.processes)}.log"
        with log.open("w") as output:
            process = self._open(script, output)
        process.log = log
        return process

    def _open(self, script, output):
        process = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=self.folder,
            env=self.env,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
