"""The limits on schemas and values. docs/reference/limits.md lists the same numbers."""

from lakestream.api.units import MIB
from lakestream.schemas.errors import InvalidSchema

MAX_SCHEMA_BYTES = MIB
MAX_REFERENCES = 100  # direct and indirect
MAX_REFERENCED_BYTES = 2 * MIB
MAX_SUBJECT_LENGTH = 512
MAX_VERSIONS = 10_000  # of one subject
MAX_COMPARISONS = 200_000  # pairs of types in one compatibility check

MAX_TEXT_DEPTH = 128  # a schema's text, and a value that is stored as JSON text
MAX_COLUMN_DEPTH = 32  # structs, lists and maps around a value
MAX_COLUMNS = 4_096  # a nested field counts as a column
MAX_INFERRED_COLUMNS = 1_000
RESERVED_COLUMNS = 100  # of those, for ordinary fields beside keys that are data

# A field that a list's element omits takes memory in Arrow and no bytes in the record. A record
# may fill FREE_CELLS cells of its lists and maps, and CELLS_PER_BYTE more for each of its bytes.
FREE_CELLS = 4_096
CELLS_PER_BYTE = 64
# A long key is in the path of every rescued value below it. The paths of a record may take
# FREE_PATH_BYTES, and PATH_BYTES_PER_BYTE more for each of its bytes.
FREE_PATH_BYTES = 4_096
PATH_BYTES_PER_BYTE = 64

TOO_MANY_COLUMNS = f"it has more than {MAX_COLUMNS} columns, nested ones included"


class ColumnBudget:
    """Stops a small schema that reuses its named types from expanding into a huge one."""

    steps = 8 * MAX_COLUMNS

    def step(self, depth: int) -> None:
        self.steps -= 1
        if self.steps < 0:
            raise InvalidSchema(TOO_MANY_COLUMNS)
        if depth > MAX_COLUMN_DEPTH:
            raise InvalidSchema(f"its columns are nested more than {MAX_COLUMN_DEPTH} deep")
