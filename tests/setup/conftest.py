import subprocess
import sys
import types

import pytest

from tests.support.site import ROOT


@pytest.fixture
def urls(settings):
    """`urls(*patterns)` makes these the site's only URLs."""

    def use(*patterns):
        module = types.ModuleType("urls")
        module.urlpatterns = list(patterns)
        settings.ROOT_URLCONF = module

    return use


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (built,) = folder.glob("*.whl")
    return built
