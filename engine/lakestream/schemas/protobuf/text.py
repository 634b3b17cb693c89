"""Tells the code of a `.proto` text from its comments and strings."""

import re

# A comment or a string. One that is not closed runs on, so that no text is scanned twice.
PROSE = r"""//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""


def imports_in(source: str) -> list[str]:
    statement = r"""\bimport\s*(?:(?:public|weak)\s*)?["']([^"'\n]+)["']"""
    return [name for name in re.findall(f"{statement}|{PROSE}", source) if name]


def names_in(source: str) -> list[str]:
    """Every word of the code, with its dots."""
    return re.findall(r"[\w.]+", re.sub(PROSE, " ", source))
