"""Measures records decoded per CPU second: ten-field orders, all valid and with one bad.

python -m benchmarks.decoding [RECORDS]
"""

import asyncio
import json
import random
import statistics
import sys
import time

from lakestream.api.streams import Framing, SchemaType, StreamSchema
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


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
