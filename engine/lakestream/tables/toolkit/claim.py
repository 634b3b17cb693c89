"""The claim: a JSON text kept in each table that says which stream writes it, and how."""

import msgspec

from lakestream.api.policy import ColumnHint, TimeUnit, WriteMode
from lakestream.api.values import Value


class Lineage(Value, frozen=True):
    """What the table has seen of its stream's schemas, and of its policy's hints."""

    version: int = 0
    schema_id: int = 0
    fields: dict[str, str] = {}  # Top-level fields, with their Protobuf numbers or "".
    renamed: dict[str, str] = {}  # A former name, and the column that it is now.
    # The timestamp of the record whose schema last changed the table: see `schema_order`.
    since_ms: int = 0
    # The hints that its columns follow. One that leaves the policy stays here, and in force.
    hints: tuple[ColumnHint, ...] = ()
    retypes: dict[str, int] = {}  # How often records have retyped a field, by its dotted name.
    # What a field's integers count, if its schemas have or had it as a time.
    units: dict[str, TimeUnit] = {}
    declared: bool = False  # Some of its rows got their types from a schema.
    key_steps: str = ""  # A digest of the transform's steps that gave its rows their keys.


class Claim(Value, frozen=True):
    """A stream's mark on a table. No stream writes a table that bears another's."""

    cluster: str
    namespace: str
    topic: str  # The stream's logical name, which a recreated topic keeps.
    generation: str  # New each time the table is created or emptied.
    stream_id: str  # The incarnation that began this generation.
    dead_letters: bool = False
    rebuild_token: str = ""
    former_tokens: tuple[str, ...] = ()  # Going back to one of them rebuilds nothing.
    write_mode: WriteMode = WriteMode.APPEND
    key: tuple[str, ...] = ()
    provisional: bool = False  # Emptied for a rebuild; its columns wait for the first rows.
    lineage: Lineage = Lineage()
    adopted: bool | None = None  # It may hold rows of other writers. None: not recorded.
    zero_copy: bool = False  # Its data files are the stream's compacted objects.

    @property
    def owner(self) -> tuple[str, str, str, bool]:
        """Names the writer. It stays the same through rebuilds and a recreated topic."""
        return self.cluster, self.namespace, self.topic, self.dead_letters

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


def read_claim(text: str | None) -> Claim | None:
    """Parses a table's claim. Returns None for a table that no stream has claimed."""
    try:
        return msgspec.json.decode(text or "", type=Claim)
    except msgspec.DecodeError:
        return None
