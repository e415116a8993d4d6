"""The proxy settings of production.md."""

import http.client
import json
import shutil
import subprocess

import pytest

from ratelimits.http.callers.addresses import client_address
from tests.support.docs import example
from tests.support.live_site.rig import Rig, get
from tests.support.servers import eventually, free_port, listening

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; {location} }}
}}
"""


@pytest.mark.parametrize(
    ("heading", "peer", "appended"),
    [
        ("nginx", "127.0.0.1", "203.0.113.7"),
        ("nginx", "", "203.0.113.7"),
        ("An AWS load balancer", "10.0.1.25", "203.0.113.7"),
        ("Cloudflare", "127.0.0.1", "203.0.113.7, 172.70.1.1"),
        ("A Google load balancer", "35.191.2.3", "203.0.113.7,34.120.0.1"),
        ("Heroku", "10.1.22.3", "203.0.113.7"),
    ],
)
def test_the_client_is_found_whatever_it_forges(configure, heading, peer, appended):
    settings = {"RATELIMITS": {}}
    exec(example("production", heading), settings)
    configure(**settings["RATELIMITS"])
    for forged in ("", "198.51.100.9, ", "10.0.0.5, 127.0.0.1, "):
        address = client_address({"REMOTE_ADDR": peer, "HTTP_X_FORWARDED_FOR": forged + appended})
        assert (address.text, address.via_trusted_proxy) == ("203.0.113.7", True)


def test_api_gateways_client_is_found_whatever_it_forges(configure):
    settings = {"RATELIMITS": {}}
    exec(example("production", "AWS API Gateway"), settings)
    configure(**settings["RATELIMITS"])
    meta = {"REMOTE_ADDR": "10.0.1.25", "HTTP_X_FORWARDED_FOR": "198.51.100.9, 10.0.2.4"}
    meta["HTTP_FORWARDED"] = "for=198.51.100.9, by=3.3.3.3;for=203.0.113.7;proto=https"
    assert client_address(meta).subject == "i203.0.113.7"


@pytest.mark.skipif(not NGINX, reason="needs nginx")
@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_nginx_names_the_client_and_stamps_its_own_queue_time(server, redis_server, tmp_path):
    with Rig(tmp_path, redis_server.url, example("production", "nginx")) as site:
        url, port, key = getattr(site, server)(), free_port(), site.key("roomy")
        site.shell("Controls.objects.create(shed_queue_ms=30_000)")
        location = example("production", "nginx", "nginx").replace("http://127.0.0.1:8000", url)
        (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, location=location))
        with subprocess.Popen([NGINX, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]) as nginx:
            try:
                eventually(lambda: listening(port))
                forged = {"X-Request-Start": "t=1500000000.0", "X-Forwarded-For": "198.51.100.9"}
                assert get(url, key, headers=forged).status == 503
                client = http.client.HTTPConnection(
                    "127.0.0.1", port, source_address=("127.0.0.2", 0)
                )
                client.request("GET", "/seen/", headers=forged)
                seen = json.load(client.getresponse())
                client.close()
            finally:
                nginx.terminate()
    assert seen["address"] == "127.0.0.2"
    assert 0 != seen["load"] < 1
