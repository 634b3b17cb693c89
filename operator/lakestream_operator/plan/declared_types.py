"""Finds the types that a Stream's `definition` gives its fields. Only `validate` parses schemas."""

import pyarrow as pa

from lakestream.api.streams import StreamSchema
from lakestream.schemas import definitions
from lakestream.schemas.confluent_framing import FIRST_MESSAGE


def declared_row(schema: StreamSchema, envelope: bool) -> pa.Schema:
    """With `envelope`, values are change events, whose `after` has the columns."""
    definition = definitions.Definition(definitions.FORMATS[schema.type], schema.definition or "")
    found = definitions.codec(definition, FIRST_MESSAGE).row_type.type
    if envelope:
        found = found.field("after").type if "after" in found.names else pa.struct([])
    return pa.schema(list(found) if pa.types.is_struct(found) else [])


def declared_type(row: pa.Schema, column: str) -> str | None:
    """Names the type of a column, or returns None if the definition has no such field."""
    found = pa.struct(row)
    for name in column.split("."):
        if not pa.types.is_struct(found) or found.get_field_index(name) < 0:
            return None
        found = found.field(name).type
    if pa.types.is_timestamp(found):
        return "timestamp"
    if pa.types.is_date(found):
        return "date"
    return str(found).partition("<")[0]
