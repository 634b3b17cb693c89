"""One row of the API table. `table.py` gathers the rows."""

import asyncio
import enum
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lakestream.kafka.wire import codec
from lakestream.kafka.wire.codec import Message, Reply

if TYPE_CHECKING:
    from lakestream.kafka.context import Context

# None means that the request gets no answer.
Outcome = Reply | asyncio.Future[Reply | None] | None
# Takes the request and its version.
Handler = Callable[["Context", Message, int], Awaitable[Outcome]]


class RequiredAcl(enum.Enum):
    """What a caller needs. The handler enforces it for each topic or group that is named."""

    OPEN = "None"
    LOGGED_IN = "Any user"
    REFUSED = "Always refused"
    TOPIC_READ = "Read on the topic"
    TOPIC_WRITE = "Write on the topic"
    TOPIC_CREATE = "Create on the topic"
    TOPIC_DELETE = "Delete on the topic"
    TOPIC_DESCRIBE = "Describe on the topic"
    TOPIC_ALTER = "Alter on the topic"
    GROUP_READ = "Read on the group"
    GROUP_DELETE = "Delete on the group"
    GROUP_DESCRIBE = "Describe on the group"


@dataclass(frozen=True)
class ApiSpec:
    name: str
    min_version: int
    max_version: int
    handler: Handler
    rule: RequiredAcl
    # A pipelined handler returns the future of its reply as soon as it has taken effect, and the
    # connection's next pipelined request starts then. Any other request runs alone.
    pipelined: bool = False
    before_login: bool = False

    @functools.cached_property
    def key(self) -> int:
        return codec.key_of(self.name)
