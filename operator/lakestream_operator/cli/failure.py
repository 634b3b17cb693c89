"""How a command gives up."""

from lakestream.api.errors import LakestreamError


class Failure(LakestreamError):
    """An expected failure: its text is printed as one line, and the command exits with 1."""
