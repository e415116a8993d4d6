import shlex
import subprocess
import sys

import pytest
from django.contrib.auth.models import User
from django.test import Client, RequestFactory

from tests.admin.manual import examples
from tests.support.policy import keyed_client
from tests.support.site import Site


def test_the_shell_examples(tmp_path):
    script = examples("Issuing a key", "sh") + examples("Rotating and revoking", "sh")
    script = script.replace("python manage.py", f"{shlex.quote(sys.executable)} -m django")

    with Site(tmp_path) as site:
        site.manage("loaddata", "ratelimits_starter")
        subprocess.run(["sh", "-ec", script], env=site.env, check=True)
        listed = site.manage("ratelimits_key", "list").stdout.splitlines()[1:]

    keys = [(words[3], words[6]) for words in map(str.split, listed)]
    assert keys == [("ci", "revoked"), ("reports", "being"), ("reports", "active")]


def test_the_python_examples(acme):
    names = {}
    exec(examples("In views", "python") + examples("Rotating and revoking", "python"), names)

    def ask(secret):
        return names["Reports"].as_view()(RequestFactory().get("/", HTTP_X_API_KEY=secret))

    assert ask(names["new_secret"]).data == {"account": acme.pk, "key": "billing"}
    assert ask(names["secret"]).status_code == 401
    assert ask(keyed_client(acme).secret).status_code == 403


@pytest.mark.parametrize("line", examples("Sending a key", "http").splitlines())
def test_each_documented_header_signs_in(acme, line):
    ann = User.objects.create(username="ann")
    name, value = line.replace("<secret>", keyed_client(acme, user=ann).secret).split(": ")

    assert Client().get("/api/private/", headers={name: value}).json() == {"user": ann.pk}
