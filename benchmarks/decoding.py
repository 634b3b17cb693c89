"""Measures records decoded per CPU second: ten-field orders, all valid and with one bad, and then
with a time in each, in microseconds and in nanoseconds.

python -m benchmarks.decoding [RECORDS]
"""

import asyncio
import itertools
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


async def json_seconds(kind, values, columns, rescued):
    """CPU seconds up to and including `__rescued`."""
    definition = json.dumps(JSON_SCHEMA) if kind == "JSON_SCHEMA" else None
    schema = StreamSchema(SchemaType(kind), definition, Framing.NONE)
    decoder = StreamDecoder(None, topic="orders", namespace="shop", schema=schema)
    started = time.process_time()
    (run,) = (await decoder.values(values, columns)).runs
    texts = column_of(run.rescued, run.positions)
    seconds = time.process_time() - started
    if (len(texts), len(texts) - texts.null_count) != (len(values), rescued):
        raise SystemExit(f"{kind}: the wrong values were rescued")
    return seconds


async def json_rescue(count):
    """Prints the rates of JSON with a rescued field, as shares of the rate of clean records."""
    rng = random.Random(0)
    clean = [json.dumps(order(rng, n), separators=(",", ":")).encode() for n in range(count)]
    arrow = {"long": "int64", "double": "float64", "string": "string", "boolean": "bool"}
    table = [(name, arrow[kind]) for name, kind in FIELDS.items()]
    # Plain JSON has no column for a field only in a full table.
    part = pa.struct((f"f{n}", "int64") for n in range(33))
    full = table + [(f"part{n}", part) for n in range(30)]
    print(f"{'format':<12}{'rescued':<22}{'clean':>10}{'in all':>8}{'in 1%':>8}")
    for kind, (name, spoil) in itertools.product(("JSON", "JSON_SCHEMA"), DIRT.items()):
        columns = pa.schema(full if name.startswith("no column") else table)
        streams = {0: column(clean)}
        for every in 1, 100:
            values = [text if n % every else spoil(text, n) for n, text in enumerate(clean)]
            streams[len(values[::every])] = column(values)
        rounds = [
            [await json_seconds(kind, values, columns, n) for n, values in streams.items()]
            for _ in range(3)
        ]
        base, *others = map(min, zip(*rounds, strict=True))
        shares = "".join(f"{base / seconds:>8.0%}" for seconds in others)
        print(f"{kind:<12}{name:<22}{count / base:>10,.0f}{shares}")


async def rate(kind, definition, values, bad):
    schema = StreamSchema(SchemaType(kind), definition, Framing.NONE)
    decoder = StreamDecoder(None, topic="orders", namespace="shop", schema=schema)
    data, rates = column(values), []
    for _ in range(6):
        started = time.process_time()
        decoded = await decoder.values(data)
        rates.append(len(values) / (time.process_time() - started))
        if (len(decoded.runs[0].rows), len(decoded.bad)) != (len(values) - bad, bad):
            raise SystemExit(f"{kind}: the wrong rows came out")
    return statistics.median(rates[1:])


async def main(count):
    await json_rescue(min(count, 32_768))
    rng = random.Random(0)
    orders = [order(rng, number) for number in range(min(count, 10_000))]
    texts = [json.dumps(row, separators=(",", ":")).encode() for row in orders]
    message = message_class(PROTO)
    print(f"{'format':<12}{'clean':>12}{'one bad':>12}")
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
    await times(orders, count)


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


async def times(orders, count):
    print(f"\n{'with a time':<12}{'micros':>12}{'nanos':>12}{'share':>8}")
    for clean, fine in zip(timed(orders, 123_456_000), timed(orders, 123_456_789), strict=True):
        name, kind, definition, _ = clean
        schema = StreamSchema(SchemaType(kind), definition, Framing.NONE)
        decoder = StreamDecoder(None, topic="orders", namespace="shop", schema=schema)
        inputs = [column(v[n % len(v)] for n in range(count)) for *_, v in (clean, fine)]
        rates = [], []
        for _ in range(6):
            for data, found, without in zip(inputs, rates, (count, 0), strict=True):
                started = time.process_time()
                (run,) = (await decoder.values(data)).runs
                rescued = column_of(run.rescued, run.positions)
                found.append(count / (time.process_time() - started))
                if (len(run.rows), rescued.null_count) != (count, without):
                    raise SystemExit(f"{name}: the wrong rows came out")
        micros, nanos = (statistics.median(found[1:]) for found in rates)
        print(f"{name:<12}{micros:>12,.0f}{nanos:>12,.0f}{nanos / micros:>8.0%}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
