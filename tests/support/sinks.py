"""What the behaviour suite needs to know of a sink.

Each file in tests/support/harnesses/ describes one sink, and is found by being there.
It defines `harness(request, tmp_path)`, a generator that yields a `Harness` for one test and then
cleans up. `request.getfixturevalue` gives it any fixture, and it may define module-level state for
a server that outlives a test. The cluster's own stores are the fixture `embedded_stores`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field


@dataclass
class Harness:
    type: str  # the TableCatalog's type
    connection: dict[str, str]
    # The current rows of (namespace, table) by a reader that shares no code with the sink, in any
    # order; None if there is no such table. Binary is bytes, a struct is a dict.
    read: Callable[[str, str], list[dict] | None]
    drop: Callable[[str, str], None]  # as an administrator would, behind the sink's back
    outage: Callable[[], AbstractContextManager]  # inside it, every call of the sink fails fast
    secrets: dict[str, str] = field(default_factory=dict)  # as from connectionFrom
