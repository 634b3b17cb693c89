"""The README and the manual, as text that tests can run."""

import re

from tests.support.manifests import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def blocks(page, language, heading=None):
    """The page's code in that language, or only what stands under one of its `##` headings."""
    text = page.read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return [code for kind, code in _FENCED.findall(text) if kind == language]


def prose(page):
    return _FENCED.sub("", page.read_text())
