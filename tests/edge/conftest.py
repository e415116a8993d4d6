"""A real nginx on loopback, in front of a second server of its own that always answers 200."""

import http.client
import io
import json
import shutil
import subprocess
from typing import NamedTuple

import pytest
from django.core.management import call_command

from tests.support.servers import eventually, free_port, listening

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
MAIN = """
daemon off; master_process off; pid nginx.pid; error_log stderr warn;
events {{}}
http {{
    access_log off;
    types {{ text/html html; }}
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{upstream}; return 200 "upstream"; }}
    include site.conf;
}}
"""


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)


class Nginx:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.port, self.upstream = free_port(), free_port()

    def generate(self, *arguments):
        out = io.StringIO()
        where = ["--listen", f"127.0.0.1:{self.port}", "--upstream", f"127.0.0.1:{self.upstream}"]
        call_command("ratelimits_edge", "nginx", *where, *arguments, stdout=out, verbosity=0)
        return out.getvalue()

    def start(self, *arguments):
        return self.serve(self.generate(*arguments))

    def serve(self, config):
        (self.folder / "site.conf").write_text(config)
        (self.folder / "nginx.conf").write_text(MAIN.format(upstream=self.upstream))
        command = [NGINX, "-p", self.folder, "-c", "nginx.conf"]
        tested = subprocess.run([*command, "-t"], capture_output=True, text=True)
        assert tested.returncode == 0 and "[warn]" not in tested.stderr, tested.stderr
        self.process = subprocess.Popen(command)
        eventually(lambda: listening(self.port))
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def call(self, path="/api/lookup/", method="GET", client=None, **headers):
        """`client` is sent as X-Forwarded-For."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"X-Forwarded-For": client} if client else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def passed(self, count, *arguments, **options):
        return [self.call(*arguments, **options).status for _ in range(count)].count(200)


@pytest.fixture
def nginx(db, tmp_path, configure):
    if not NGINX:
        pytest.skip("needs nginx")
    configure(TRUSTED_PROXIES=["127.0.0.1"])
    server = Nginx(tmp_path)
    yield server
    server.stop()
