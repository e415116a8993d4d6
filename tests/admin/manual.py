"""The examples in docs/keys.md."""

import re
import shlex

from tests.support.site import ROOT


def examples(heading, language):
    section = (
        (ROOT / "docs" / "keys.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )
    return "".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))


def commands(heading):
    return [shlex.split(line)[2:] for line in examples(heading, "sh").splitlines()]
