"""How a command reports what went wrong."""

from lakestream.api.errors import LakestreamError


class Failure(LakestreamError):
    """An expected failure: its text is printed as one line, and the command exits with 1."""


def printable(text: str) -> str:
    """Escapes control characters, so that other people's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
