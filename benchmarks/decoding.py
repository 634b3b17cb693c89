"""Measures records decoded per CPU second: ten-field orders that are all valid, with one bad, and
with a value that is rescued.

python -m benchmarks.decoding [RECORDS]
"""

import asyncio
import json
import random
import re
import statistics
import sys
import time
from datetime import UTC, datetime

import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas.columns.rescued import column_of
from lakestream.schemas.decoder import StreamDecoder
from tests.support.decoding import avro, column, message_class, record

ROUNDS = 15  # The streams take turns, and the fastest round of each counts.
FIELDS = {
    "id": "long",
    "customer": "string",
    "product": "string",
    "quantity": "long",
    "price": "double",
    "discount": "double",
    "country": "string",
    "express": "boolean",
    "created": "long",
    "note": "string",
}
AVRO = record(**FIELDS)
JSON_TYPES = {"long": "integer", "double": "number", "string": "string", "boolean": "boolean"}
JSON_SCHEMA = {"properties": {name: {"type": JSON_TYPES[kind]} for name, kind in FIELDS.items()}}
PROTO_TYPES = {"long": "int64", "double": "double", "string": "string", "boolean": "bool"}
PROTO_FIELDS = (f"{PROTO_TYPES[FIELDS[name]]} {name} = {n};" for n, name in enumerate(FIELDS, 1))
PROTO = f'syntax = "proto3"; message Order {{ {" ".join(PROTO_FIELDS)} }}'


def order(rng, number):
    return {
        "id": number,
        "customer": f"customer-{rng.randrange(10_000)}",
        "product": f"sku-{rng.randrange(1000)}",
        "quantity": rng.randrange(1, 10),
        "price": rng.randrange(100_000) / 100,
        "discount": rng.randrange(50) / 100,
        "country": rng.choice(["DE", "FR", "US", "JP"]),
        "express": rng.random() < 0.2,
        "created": 1_767_225_600_000 + number,
        "note": "leave at the door",
    }


# How a record is spoiled so that one of its fields is rescued. Its number is at hand.
DIRT = {
    "stray type": lambda text, _: re.sub(rb'"quantity":(\d+)', rb'"quantity":"\1"', text),
    "inexact number": lambda text, _: re.sub(rb'("price":[\d.]+)', rb"\g<1>%020d" % 1, text),
    "no column": lambda text, _: text[:-1] + b',"extra":"value"}',
    "no column, any name": lambda text, number: text[:-1] + b',"extra%d":1}' % number,
}


async def seconds_for(decoder, values, columns, rescued):
    """CPU seconds up to and including `__rescued`."""
    started = time.process_time()
    (run,) = (await decoder.values(values, columns)).runs
    texts = column_of(run.rescued, run.positions)
    seconds = time.process_time() - started
    if (len(texts), len(texts) - texts.null_count) != (len(values), rescued):
        raise SystemExit(f"{decoder.schema.type}: the wrong values were rescued")
    return seconds


def decoder_of(kind, definition):
    schema = StreamSchema(SchemaType(kind), definition, Framing.NONE)
    return StreamDecoder(None, topic="orders", namespace="shop", schema=schema)


async def compare(format_name, what, decoder, clean, dirty, columns=None):
    """Prints the rate of clean records, and as shares of it those with all and with 1% dirty."""
    some = [clean[n] if n % 100 else dirty[n] for n in range(len(clean))]
    streams = {0: column(clean), len(dirty): column(dirty), len(dirty[::100]): column(some)}
    rounds = [
        [await seconds_for(decoder, values, columns, n) for n, values in streams.items()]
        for _ in range(ROUNDS)
    ]
    base, *others = map(min, zip(*rounds, strict=True))
    shares = "".join(f"{base / seconds:>8.0%}" for seconds in others)
    print(f"{format_name:<12}{what:<22}{len(clean) / base:>10,.0f}{shares}")


async def json_rescue(orders):
    clean = [json.dumps(row, separators=(",", ":")).encode() for row in orders]
    arrow = {"long": "int64", "double": "float64", "string": "string", "boolean": "bool"}
    table = [(name, arrow[kind]) for name, kind in FIELDS.items()]
    # Plain JSON has no column for a field only in a full table.
    part = pa.struct((f"f{n}", "int64") for n in range(33))
    full = table + [(f"part{n}", part) for n in range(30)]
    for name, spoil in DIRT.items():
        dirty = [spoil(text, number) for number, text in enumerate(clean)]
        columns = pa.schema(full if name.startswith("no column") else table)
        await compare("JSON", name, decoder_of("JSON", None), clean, dirty, columns)
        decoder = decoder_of("JSON_SCHEMA", json.dumps(JSON_SCHEMA))
        await compare("JSON Schema", name, decoder, clean, dirty, pa.schema(table))


async def protobuf_rescue(orders):
    """The records are written under a schema that has one more field than the reader's."""
    new = "string extra = 11;"
    nested = PROTO.replace("string note", "message Note { string text = 1; } Note note")
    for what, reader, writer, clean, dirty in [
        ("no column", PROTO, PROTO.replace("}", new + "}"), {}, {"extra": "value"}),
        (
            "no column, nested",
            nested,
            nested.replace("}", new + "}", 1),
            {"note": {"text": "leave at the door"}},
            {"note": {"text": "leave at the door", "extra": "value"}},
        ),
    ]:
        message = message_class(writer)
        streams = (
            [message(**row | own).SerializeToString() for row in orders] for own in (clean, dirty)
        )
        await compare("Protobuf", what, decoder_of("PROTOBUF", reader), *streams)


async def rescue(count):
    rng = random.Random(0)
    orders = [order(rng, number) for number in range(count)]
    print(f"{'format':<12}{'rescued':<22}{'clean':>10}{'in all':>8}{'in 1%':>8}")
    await json_rescue(orders)
    await protobuf_rescue(orders)
    for clean, fine in zip(timed(orders, 123_456_000), timed(orders, 123_456_789), strict=True):
        name, kind, definition, values = clean
        await compare(name, "nanoseconds", decoder_of(kind, definition), values, fine[-1])


async def rate(kind, definition, values, bad):
    decoder, data, rates = decoder_of(kind, definition), column(values), []
    for _ in range(6):
        started = time.process_time()
        decoded = await decoder.values(data)
        rates.append(len(values) / (time.process_time() - started))
        if (len(decoded.runs[0].rows), len(decoded.bad)) != (len(values) - bad, bad):
            raise SystemExit(f"{kind}: the wrong rows came out")
    return statistics.median(rates[1:])


async def main(count):
    await rescue(min(count, 32_768))
    rng = random.Random(0)
    orders = [order(rng, number) for number in range(min(count, 10_000))]
    texts = [json.dumps(row, separators=(",", ":")).encode() for row in orders]
    message = message_class(PROTO)
    print(f"\n{'format':<12}{'clean':>12}{'one bad':>12}")
    for kind, definition, distinct in [
        ("JSON", None, texts),
        ("JSON_SCHEMA", json.dumps(JSON_SCHEMA), texts),
        ("AVRO", json.dumps(AVRO), [avro(AVRO, row) for row in orders]),
        ("PROTOBUF", PROTO, [message(**row).SerializeToString() for row in orders]),
    ]:
        values = [distinct[number % len(distinct)] for number in range(count)]
        clean = await rate(kind, definition, values, 0)
        values[count // 2] = values[count // 2][:-1]
        print(f"{kind:<12}{clean:>12,.0f}{await rate(kind, definition, values, 1):>12,.0f}")


def timed(orders, nanos):
    """Each format's definition and values, with `created` as a time that has these nanoseconds."""
    seconds = [1_767_225_600 + row["id"] for row in orders]
    texts = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}.{nanos:09}" for at in seconds)
    rows = [
        row | {"created": text.rstrip("0") + "Z"} for row, text in zip(orders, texts, strict=True)
    ]
    moment = {"created": {"type": "string", "format": "date-time"}}
    schema = json.dumps({"properties": JSON_SCHEMA["properties"] | moment})
    yield "JSON Schema", "JSON_SCHEMA", schema, [json.dumps(row).encode() for row in rows]

    kinds = {name: {"type": {"long": "int64"}.get(kind, kind)} for name, kind in FIELDS.items()}
    kinds["created"] = {"type": "string", "name": "io.debezium.time.ZonedTimestamp"}
    connect = {"type": "struct", "fields": [kind | {"field": n} for n, kind in kinds.items()]}
    wrapped = [json.dumps({"schema": connect, "payload": row}).encode() for row in rows]
    yield "Connect", "JSON", None, wrapped

    text = PROTO.replace("int64 created", "google.protobuf.Timestamp created")
    text = text.replace(" message", ' import "google/protobuf/timestamp.proto"; message')
    message = message_class(text)
    stamps = ({"created": {"seconds": at, "nanos": nanos}} for at in seconds)
    pairs = zip(orders, stamps, strict=True)
    yield "Protobuf", "PROTOBUF", text, [message(**a | b).SerializeToString() for a, b in pairs]


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
