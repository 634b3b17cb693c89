"""How a command gives up."""


class Failure(Exception):
    """An expected failure: its text is printed as one line, and the command exits with 1."""
