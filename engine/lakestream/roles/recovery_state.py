"""What a role that waits for a recovery says on /readyz, and how the operator reads it.

The planner imports this module, so it must not load SQLAlchemy or aiohttp.
"""

import re
from enum import StrEnum
from typing import NamedTuple

SKIP_DAMAGE = "-skip-damage"  # After a token, it gives up what follows a damaged journal object.
TOKEN_PATTERN = rf"^[0-9a-f]{{8}}-[0-9]{{1,9}}({SKIP_DAMAGE})?$"


class Stage(StrEnum):
    """How far a recovery is, the most telling first. Other releases read these words."""

    RUNNING = "is running"
    DAMAGED = "has met damage"
    FAILED = "has failed"
    NEEDED = "is needed"


_LINE = re.compile(rf"recovery (\S+) ({'|'.join(Stage)}): (.*)", re.S)


class RecoveryState(NamedTuple):
    """One process's view of the recovery that `token` names."""

    token: str
    stage: Stage
    detail: str

    def __str__(self) -> str:
        return f"recovery {self.token} {self.stage}: {self.detail}"

    @classmethod
    def parse(cls, line: str) -> "RecoveryState | None":
        match = _LINE.fullmatch(line)
        return cls(match[1], Stage(match[2]), match[3]) if match else None


def asks_for(given: str | None, token: str) -> bool:
    """Whether the value of `--recover` starts the recovery that `token` names."""
    return given in (token, token + SKIP_DAMAGE)
