"""Where an external schema registry is, and how to log in to it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RegistrySettings:
    """The URL of an external schema registry, and its HTTP Basic login."""

    url: str
    username: str | None = None
    password: str | None = field(default=None, repr=False)
