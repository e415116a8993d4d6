"""The fenced code blocks of the docs, so that tests run the very text that users copy."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PART = re.compile(
    r"^(?P<indent> *)```(?P<language>[\w+-]*)[^\n]*\n(?P<code>.*?)^(?P=indent)```$"
    r"|^(?P<level>#+) +(?P<heading>[^\n]+?) *$",
    re.MULTILINE | re.DOTALL,
)


def read(page):
    """A page's text. `page` is "keys" (or "keys.md", "docs/keys.md") or "README"."""
    name = Path(page).stem
    return (ROOT / ("README.md" if name == "README" else f"docs/{name}.md")).read_text()


def examples(page, language="python", under=None):
    """A page's blocks in that language, in order: all, or those under a heading at any depth."""
    found, headings = [], {}
    for part in _PART.finditer(read(page)):
        if part["heading"]:
            level = len(part["level"])
            headings = {n: text for n, text in headings.items() if n < level}
            headings[level] = part["heading"]
        elif part["language"] == language and (under is None or under in headings.values()):
            found.append(textwrap.dedent(part["code"]))
    assert found, f"{page} has no {language} example" + (f" under {under!r}" if under else "")
    return found


def example(page, heading, language="python"):
    """The one block in that language under a heading."""
    found = examples(page, language, under=heading)
    assert len(found) == 1, f"{page} has {len(found)} {language} examples under {heading!r}"
    return found[0]
