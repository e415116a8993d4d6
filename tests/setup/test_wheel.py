import zipfile

from tests.support.site import ROOT


def test_the_wheel_holds_the_whole_app_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {
        file.relative_to(ROOT).as_posix()
        for file in (ROOT / "ratelimits").rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert shipped >= {
        "ratelimits/engine/decide.lua",
        "ratelimits/fixtures/ratelimits_starter.json",
        "ratelimits/migrations/0001_initial.py",
        "ratelimits/py.typed",
        "ratelimits/templates/ratelimits/refused.html",
    }
    assert any(name.startswith("ratelimits/static/") for name in shipped)
