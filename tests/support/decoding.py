"""Decoding without a registry, and the writers that tests make their values with."""

import asyncio
import io
import json
from dataclasses import replace
from decimal import Decimal

import fastavro
import numpy as np
import pyarrow as pa
from google.protobuf import message_factory

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas import definitions
from lakestream.schemas.columns import convert
from lakestream.schemas.columns.decoded import RawValues
from lakestream.schemas.columns.rescued import column_of
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.definitions import Definition


def column(values):
    return pa.array([v.encode() if isinstance(v, str) else v for v in values], pa.binary())


def decode(kind, definition, values, columns=None, envelope=False):
    """Bare values, with the check that every position is accounted for once."""
    if definition is not None and not isinstance(definition, str):
        definition = json.dumps(definition)
    schema = StreamSchema(SchemaType(kind), definition, Framing.NONE)
    decoder = StreamDecoder(None, topic="t", namespace="n", schema=schema, envelope=envelope)
    return accounted(asyncio.run(decoder.values(column(values), columns)), len(values))


def accounted(decoded, count):
    places = [*decoded.nulls.tolist(), *(bad.position for bad in decoded.bad)]
    for run in decoded.runs:
        run.rows.validate(full=True)
        assert run.rows.num_columns == 0 or len(run.rows) == len(run.positions)
        assert run.positions.tolist() == sorted(run.positions.tolist())
        places += run.positions.tolist()
    assert sorted(places) == list(range(count))
    return decoded


def outcomes(decoded):
    """For each position: its row, None for a null value, or the reason that it is bad."""
    found = dict.fromkeys(decoded.nulls.tolist()) | dict(decoded.bad)
    for run in decoded.runs:
        rows = run.rows.to_pylist(maps_as_pydicts="strict") or [{}] * len(run.positions)
        found |= zip(run.positions.tolist(), rows, strict=True)
    return [found[position] for position in sorted(found)]


def rescued_of(run):
    """For each row of a run: what `__rescued` holds, or None."""
    texts = column_of(run.rescued, run.positions).to_pylist()
    return [text and json.loads(text, parse_float=Decimal) for text in texts]


def types(decoded):
    (run,) = decoded.runs
    return dict(zip(run.rows.schema.names, run.rows.schema.types, strict=True))


def avro(schema, value):
    data = io.BytesIO()
    fastavro.schemaless_writer(data, schema, value)
    return data.getvalue()


def record(name="Row", /, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": field, "type": kind} for field, kind in fields.items()],
    }


def message_class(text, *path):
    schema = definitions.parse(Definition("PROTOBUF", text))
    return message_factory.GetMessageClass(schema.message(path or (0,)))


def framed(schema_id, body):
    return b"\0" + schema_id.to_bytes(4) + body


def check_compatibility(format, old, new, problem):
    """Asserts that `new` reads what `old` wrote, or else that `problem` is among the reasons."""
    found = definitions.incompatibilities(Definition(format, new), Definition(format, old))
    assert found == [] if problem is None else problem in " ".join(found)


def taken_in_bulk(codec, values):
    """Whether the bulk path takes the values. If it does, it must agree with the other path."""
    data = column(values)
    bulk = convert._in_bulk(codec.row_type, codec.parse_all, data, np.arange(len(data)))
    if bulk is None:
        return False
    rows = bulk.rows
    rows.validate(full=True)
    (plain,) = convert.convert(
        replace(codec, parse_all=None), RawValues(data, np.arange(len(data)))
    )
    assert (plain.bad, plain.nulls) == ([], [])
    assert rows.type == plain.rows.type
    assert _comparable(rows) == _comparable(plain.rows)
    assert rescued_of(bulk) == rescued_of(plain)
    return True


def _comparable(rows):
    """NaN equals itself here, and the order of a map's entries does not count."""

    def normal(value):
        if isinstance(value, dict):
            return {key: normal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [normal(item) for item in value]
        return "NaN" if value != value else value

    return normal(rows.to_pylist(maps_as_pydicts="strict"))
