"""A stream's decoder, on the built-in registry and through the client of an external one."""

import contextlib
import json
from unittest import mock

import pyarrow as pa
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from lakestream.api.errors import StoreUnavailable
from lakestream.api.streams import SchemaType, Stream, StreamSchema
from lakestream.registry import sql as registry_rows
from lakestream.registry.connect import open_registry
from lakestream.registry.settings import RegistrySettings
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.definitions import Definition
from lakestream.schemas.errors import (
    ForeignSubject,
    IncompatibleSchema,
    InvalidSchema,
    RegistryUnavailable,
)
from lakestream.schemas.lookup import NAMES_AT_ONCE
from lakestream.schemas.source import register_definition
from lakestream.tables.prepare.former_schemas import Decoders
from tests.support.decoding import accounted, avro, column, framed, outcomes, record
from tests.support.registry import serving_registry

V1 = record(id="int")
V2 = record(ID="string", id="long")
V2["fields"][0]["default"] = ""


@pytest.fixture(params=["built-in", "external"])
async def registry(request, embedded_engine):
    async with contextlib.AsyncExitStack() as stack:
        url = None
        if request.param == "external":
            url = await stack.enter_async_context(serving_registry(embedded_engine))
        yield await stack.enter_async_context(
            open_registry(embedded_engine.metadata, RegistrySettings(url))
        )


async def declare(registry, schema, topic="orders", namespace="shop", kind=SchemaType.AVRO):
    declared = StreamSchema(kind, schema if isinstance(schema, str) else json.dumps(schema))
    return await register_definition(registry, topic=topic, namespace=namespace, schema=declared)


def decoder_of(registry, kind=SchemaType.REGISTRY, envelope=False):
    schema = StreamSchema(kind)
    return StreamDecoder(
        registry, topic="orders", namespace="shop", schema=schema, envelope=envelope
    )


async def decoded(registry, values, **options):
    return accounted(await decoder_of(registry, **options).values(column(values)), len(values))


async def test_a_schema_change_in_mid_batch_gives_a_run_for_each_version(registry):
    first, second = await declare(registry, V1), await declare(registry, V2)
    old, new = framed(first, avro(V1, {"id": 1})), framed(second, avro(V2, {"ID": "a", "id": 2}))
    found = await decoded(registry, [old, None, new, old, b"plain", framed(99, b"\2"), b"\0\0"])
    assert [(r.schema_id, r.version, r.positions.tolist()) for r in found.runs] == [
        (first, 1, [0, 3]),
        (second, 2, [2]),
    ]
    *rows, unframed, unknown, short = outcomes(found)
    assert rows == [{"id": 1}, None, {"ID__2": "a", "id": 2}, {"id": 1}]
    assert "lacks Confluent framing" in unframed
    assert (unknown, short) == ("the registry has no schema 99 for this stream", unframed)
    assert (await decoder_of(registry).columns_at(2)).names == ["ID", "id__2"]
    assert await decoder_of(registry).columns_at(3) is None


async def test_without_a_subject_values_that_name_no_schema_are_bytes(registry):
    value = framed(1, b"\2")
    assert outcomes(await decoded(registry, [value, None])) == [{"payload": value}, None]
    assert outcomes(await decoded(registry, ['{"op": "c"}'], envelope=True)) == [{"op": "c"}]
    await declare(registry, V1)
    assert outcomes(await decoded(registry, [value])) == [{"id": 1}]
    assert outcomes(await decoded(registry, [value], kind=SchemaType.NONE)) == [{"payload": value}]


async def under(registry, subject, schema, namespace="shop", format="AVRO"):
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return await registry.declare(subject, namespace, Definition(format, text))


async def test_a_value_is_decoded_by_its_id_whatever_its_subject(registry):
    paid = await under(registry, "orders-Paid", record("Paid", amount="int"))
    sent = await under(registry, "com.shop.Sent", record("Sent", to="string"))
    values = [framed(paid, b"\2"), framed(sent, b"\2a"), framed(paid, b"\2!")]
    found = await decoded(registry, values)
    assert outcomes(found) == [{"amount": 1}, {"to": "a"}, "1 bytes follow the Avro data"]
    assert [(r.schema_id, r.version, r.declared) for r in found.runs] == [
        (paid, None, True),
        (sent, None, True),
    ]


async def test_binary_data_stays_binary_and_costs_few_questions(registry):
    taken = await under(registry, "other", record(s="string"))
    values = [(n << 24).to_bytes(8) for n in range(taken, 1000)]
    values += [b"\1" + n.to_bytes(20, "little") for n in range(1000)]
    with (
        mock.patch.object(registry, "by_ids", wraps=registry.by_ids) as by_ids,
        mock.patch.object(registry, "by_guids", wraps=registry.by_guids) as by_guids,
    ):
        assert outcomes(await decoded(registry, values)) == [{"payload": v} for v in values]
    assert sum(len(c.args[0]) for c in by_ids.mock_calls + by_guids.mock_calls) == 2 * NAMES_AT_ONCE


async def test_a_table_that_began_as_one_binary_column_keeps_it_filled(registry):
    paid = await under(registry, "orders-Paid", record("Paid", amount="int"))
    text = await under(registry, "text", ["null", "string"])
    values = [framed(paid, b"\2"), framed(text, b"\2\2a"), framed(text, b"\0"), framed(paid, b"")]
    columns = pa.schema({"payload": pa.binary(), "__offset": pa.int64()})
    found = accounted(await decoder_of(registry).values(column([*values, None]), columns), 5)
    assert outcomes(found) == [
        {"payload": values[0], "amount": 1},
        *({"payload": value} for value in values[1:]),
        None,
    ]


@pytest.mark.parametrize(
    ("default", "plain"), [("JSON", {"n": 2}), ("NONE", {"payload": b'{"n": 2}'})]
)
async def test_a_default_type_reads_the_values_that_name_no_schema(registry, default, plain):
    paid = await under(registry, "orders-Paid", record("Paid", amount="int"))
    decoders = Decoders(registry, Stream("shop", "orders"), False, default)
    decoder = await decoders.of({}, {})
    values = column([framed(paid, b"\2"), '{"n": 2}'])
    assert outcomes(await decoder.values(values)) == [{"amount": 1}, plain]
    await declare(registry, V1)
    assert "lacks Confluent framing" in outcomes(await decoder.values(values))[1]


def headers_of(*lists):
    kind = pa.list_(pa.struct({"name": pa.string(), "value": pa.binary()}))
    return pa.chunked_array([pa.array([[("first", b"")], *lists], kind)])[1:]


async def test_a_header_names_the_schema_of_a_value_or_a_key(registry):
    first = await declare(registry, V1)
    text = 'syntax = "proto3"; message A {} message B { int32 b = 1; }'
    proto = await under(registry, "B", text, format="PROTOBUF")
    name, stale = "__value_schema_id", framed(99, b"")
    records = [
        (b"\2", [("x", None), (name, stale), (name, framed(first, b""))]),
        (None, [(name, framed(first, b""))]),
        (b"", [(name, framed(proto, b"\2\2"))]),
        (framed(first, b"\4"), None),
        (framed(first, b"\6"), [(name, stale)]),
        (framed(first, b"\x08"), [(name, b"1")]),
        (b"\2", [(name, stale)]),
        (b"\0\x08\1", [(name, framed(proto, b""))]),
        (b"\2", [("__key_schema_id", framed(first, b""))]),
    ]
    values, headers = column(r[0] for r in records), headers_of(*(r[1] for r in records))
    decoder = decoder_of(registry)
    *rows, unknown, short, unframed = outcomes(
        accounted(await decoder.values(values, headers=headers), len(records))
    )
    assert rows == [{"id": 1}, None, {"b": 0}, {"id": 2}, {"id": 3}, {"id": 4}]
    assert unknown == "the registry has no schema 99 for this stream"
    assert short == "the header with its schema id has the wrong length"
    assert "lacks Confluent framing" in unframed
    assert outcomes(await decoder.keys(values[-1:], headers=headers[-1:])) == [{"id": 1}]


async def test_beside_plain_json_framing_may_be_stale_or_unknown(registry):
    paid = await under(registry, "orders-Paid", record("Paid", amount="int"))
    copied = [("__value_schema_id", framed(paid, b""))]
    values = column(['{"n": 2}', b"\2", "12", "{", framed(99, b"\xff"), b"\xff"])
    decoder = await Decoders(registry, Stream("shop", "orders"), False, "JSON").of({}, {})
    found = await decoder.values(values, headers=headers_of(*[copied] * 4, [], []))
    *rows, unknown, binary = outcomes(accounted(found, len(values)))
    assert rows[:3] == [{"n": 2}, {"amount": 1}, "1 bytes follow the Avro data"]
    assert "JSON" not in rows[3]
    assert unknown.startswith("the registry has no schema 99 for this stream; not JSON")
    assert binary.startswith("not JSON")


async def test_a_guid_names_a_schema_of_the_namespace_in_a_header_or_a_prefix(embedded_engine):
    async with open_registry(embedded_engine.metadata) as registry:
        prefixes = []
        for namespace, schema in ("shop", V1), ("hr", record(secret="int")):
            schema_id = await under(registry, f"{namespace}.Event", schema, namespace)
            prefixes.append(b"\1" + (await registry.schemas.get(schema_id)).guid.bytes)
        values = [b"\2", b"\2", *(prefix + b"\4" for prefix in prefixes)]
        headers = headers_of(*([("__value_schema_id", p)] for p in prefixes), [], [])
        assert outcomes(await decoder_of(registry).values(column(values), headers=headers)) == [
            {"id": 1},
            {"payload": b"\2"},
            {"id": 2},
            {"payload": values[3]},
        ]


async def test_an_outside_registry_may_hold_a_default_that_is_not_of_its_type():
    schema = record() | {"fields": [{"name": "s", "type": "string", "default": None}]}

    async def answer(request):
        is_schema = request.path == "/schemas/ids/1"
        return web.json_response({"schema": json.dumps(schema)} if is_schema else [])

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with (
        Server(app, host="127.0.0.1") as server,
        open_registry(None, RegistrySettings(f"http://127.0.0.1:{server.port}")) as registry,
    ):
        assert outcomes(await decoded(registry, [framed(1, b"\2a")])) == [{"s": "a"}]


async def test_a_definition_is_registered_once_or_refused_with_the_reason(registry):
    assert await declare(registry, V1) == await declare(registry, V1)
    with pytest.raises(IncompatibleSchema, match="field id: int cannot be read as string"):
        await declare(registry, record(id="string"))
    with pytest.raises(InvalidSchema, match="Nope is not defined"):
        await declare(registry, record(id="Nope"))
    plain = StreamSchema(SchemaType.JSON)
    assert await register_definition(registry, topic="t", namespace="n", schema=plain) is None


async def test_keys_are_framed_or_json_and_named_as_the_values_are(registry):
    value_id, key_id = await declare(registry, V2), await declare(registry, V1, topic="other")
    decoder = decoder_of(registry)
    await decoder.values(pa.chunked_array([column([framed(value_id, b"\0\0")]), column([None])]))
    keys = await decoder.keys(column([framed(key_id, b"\2"), '{"id": 2}', None]))
    assert outcomes(keys) == [{"id__2": 1}, {"id__2": 2}, None]


async def test_message_indexes_that_name_nothing_are_bad_records(registry):
    text = 'syntax = "proto3"; message M { int32 a = 1; }'
    schema_id = await declare(registry, text, kind=SchemaType.PROTOBUF)
    bodies = [b"\2\0\x08\1", b"\2\2", b"\4\0\1", b"", b"\xfe\xff\xff\xff\x0f"]
    good, *bad = outcomes(await decoded(registry, [framed(schema_id, body) for body in bodies]))
    assert good == {"a": 1}
    assert [reason.rpartition(": ")[2] for reason in bad] == [
        "it has no message at index 1",
        "it has no message at index 0.-1",
        *["the Protobuf message indexes are malformed"] * 2,
    ]


async def test_a_table_cannot_show_another_namespaces_schema(embedded_engine):
    async with open_registry(embedded_engine.metadata) as registry:
        theirs = await declare(registry, record(secret="int"), topic="payroll", namespace="hr")
        await declare(registry, V1)
        (bad,) = (await decoded(registry, [framed(theirs, b"\2")])).bad
        assert "no schema" in bad.reason
        with pytest.raises(ForeignSubject, match="payroll-value belongs to another namespace"):
            await declare(registry, V1, topic="payroll")


async def test_an_outage_of_the_built_in_registry_is_raised(embedded_engine):
    async with open_registry(embedded_engine.metadata) as registry:
        value = framed(await declare(registry, V1), b"\2")
        with (
            mock.patch.object(
                registry_rows, "subject_versions", side_effect=StoreUnavailable("down")
            ),
            pytest.raises(RegistryUnavailable, match="down"),
        ):
            await decoded(registry, [value])
        assert outcomes(await decoded(registry, [value])) == [{"id": 1}]


PASSWORD = "marker-password"
GOOD = json.dumps({"schema": json.dumps(V1)})


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (None, ""),
        (500, json.dumps({"error_code": 50001, "message": f"saw {PASSWORD}"})),
        (401, "Unauthorized"),
        (404, "<html>No such page</html>"),
        (404, '{"error_code": 404, "message": "no such route"}'),
        (200, "<html>Welcome</html>"),
        (200, ""),
        (200, "{}"),
        (200, GOOD[:-5]),
        (200, '{"schema": "rubbish"}'),
        (200, '{"schema": "{}", "schemaType": "XML"}'),
        (200, " " * (9 << 20) + GOOD),
    ],
    ids=lambda value: str(value)[:20].strip(),
)
async def test_an_outage_or_rubbish_is_raised_and_not_remembered(status, body):
    broken = {"/subjects/orders-value/versions", "/schemas/ids/1"}
    answers = {"/subjects/orders-value/versions": "[1]", "/schemas/ids/1": GOOD}

    async def answer(request):
        assert request.headers["Authorization"].startswith("Basic ")
        if request.path not in broken:
            return web.Response(text=answers.get(request.path, "[]"))
        if status is None:
            request.transport.abort()
        return web.Response(status=status or 200, text=body)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with (
        Server(app, host="127.0.0.1") as server,
        open_registry(
            None, RegistrySettings(f"http://me:{PASSWORD}@127.0.0.1:{server.port}/")
        ) as registry,
    ):
        for path in answers:
            with pytest.raises(RegistryUnavailable, match=r"at http://127\.0\.0\.1") as failure:
                await decoded(registry, [framed(1, b"\2")])
            assert failure.value.retriable
            assert PASSWORD not in str(failure.value)
            broken.remove(path)
        assert outcomes(await decoded(registry, [framed(1, b"\2")])) == [{"id": 1}]
