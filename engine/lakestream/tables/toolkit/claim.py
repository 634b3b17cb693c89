"""What a table says about who writes it, and how. It is kept in the table, as JSON."""

import msgspec

from lakestream.api.policy import WriteMode
from lakestream.api.values import Value


class Lineage(Value, frozen=True):
    """What the table has seen of its stream's registered schemas."""

    version: int = 0
    schema_id: int = 0
    fields: dict[str, str] = {}  # Top-level fields, with their Protobuf numbers or "".
    renamed: dict[str, str] = {}  # A former name, and the column that it is now.


class Claim(Value, frozen=True):
    cluster: str
    namespace: str
    topic: str  # The stream's logical name, which a recreated topic keeps.
    generation: str  # New each time the table is made or emptied.
    stream_id: str  # The incarnation that began this generation.
    dead_letters: bool = False
    rebuild_token: str = ""
    former_tokens: tuple[str, ...] = ()  # Going back to one of them rebuilds nothing.
    write_mode: WriteMode = WriteMode.APPEND
    key: tuple[str, ...] = ()
    provisional: bool = False  # Emptied for a rebuild; its columns wait for the first rows.
    lineage: Lineage = Lineage()
    adopted: bool | None = None  # It may hold rows of other writers. None: not recorded.

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


def read_claim(text: str | None) -> Claim | None:
    """None for a table that no stream has claimed."""
    try:
        return msgspec.json.decode(text or "", type=Claim)
    except msgspec.DecodeError:
        return None
