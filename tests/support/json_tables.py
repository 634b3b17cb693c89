"""Decodes JSON into an Arrow table with `__rescued`, without a sink."""

import asyncio
import json
from decimal import Decimal

import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.rescued import column_of
from lakestream.schemas.decoder import StreamDecoder
from tests.support.decoding import accounted, column


def plain(*values, columns=None, envelope=False, **rules):
    texts = [json.dumps(v) if isinstance(v, dict) else v for v in values]
    schema = StreamSchema(SchemaType.JSON, None, Framing.NONE)
    decoder = StreamDecoder(
        None, topic="t", namespace="n", schema=schema, envelope=envelope, rules=Rules(**rules)
    )
    stored = None if columns is None else pa.schema(columns)
    return accounted(asyncio.run(decoder.values(column(texts), stored)), len(texts))


def table_of(decoded):
    (run,) = decoded.runs
    names = [*run.rows.column_names, "__rescued"]
    return pa.table([*run.rows.columns, column_of(run.rescued, run.positions)], names)


def rescued(decoded):
    """What `__rescued` holds in each row."""
    texts = table_of(decoded)["__rescued"].to_pylist()
    return [json.loads(text or "{}", parse_float=Decimal) for text in texts]


def causes(decoded):
    return {(".".join(r.field), r.cause.value) for run in decoded.runs for r in run.rescued}
