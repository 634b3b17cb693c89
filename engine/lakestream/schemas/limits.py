"""What a schema or a value may hold. docs/reference/limits.md lists the same numbers."""

MAX_SCHEMA_BYTES = 1 << 20
MAX_REFERENCES = 100  # direct and indirect
MAX_REFERENCED_BYTES = 2 << 20
MAX_SUBJECT_LENGTH = 512
MAX_VERSIONS = 10_000  # of one subject
MAX_COMPARISONS = 200_000  # pairs of types in one compatibility check

MAX_TEXT_DEPTH = 128  # a schema's text, and a value that is stored as JSON text
MAX_COLUMN_DEPTH = 32  # structs, lists and maps around a value
MAX_COLUMNS = 4_096  # a nested field counts as a column
MAX_INFERRED_COLUMNS = 1_000

# An absent member of a list's element takes memory in Arrow and no bytes in the record. A record
# may fill FREE_CELLS cells of its lists and maps, and CELLS_PER_BYTE more for each of its bytes.
FREE_CELLS = 4_096
CELLS_PER_BYTE = 64
