"""The evolution switches and the base schema version, on Iceberg."""

from unittest import mock

import pytest


def optional(name, type_="string", **more):
    return {"name": name, "type": ["null", type_], "default": None, **more}


async def names(lake):
    return [name for name in (await lake.rows())[0] if not name.startswith("__")]


@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize(
    ("switch", "fields", "value"),
    [
        ("addColumn", [("n", "int"), ("x", "int")], {"n": 2, "x": 5}),
        ("addNullableColumn", [("n", "int"), optional("x")], {"n": 2, "x": "new"}),
        ("widenType", [("n", "long")], {"n": 2**40}),
        ("nullabilityRelax", [optional("n", "int")], {"n": None}),
    ],
)
async def test_a_switch_lets_the_table_grow_or_without_rescue_makes_a_dead_letter(
    iceberg, switch, fields, value, on
):
    await iceberg.declare(schema="REGISTRY", evolution={switch: on, "rescue": False})
    await iceberg.deliver((await iceberg.avro(("n", "int")))(n=1))
    with mock.patch.object(iceberg.registry, "conflicts", return_value=[]):  # Compatibility NONE.
        await iceberg.deliver((await iceberg.avro(*fields))(**value))
    if on:
        assert (await iceberg.column("n", *value))[1][1:] == tuple(value.values())
        assert await iceberg.rows("orders_dlt") is None
    else:
        assert (await names(iceberg), await iceberg.column("n")) == (["n"], [1])
        (reason,) = await iceberg.letters("failure_reason")
        assert f"evolution.{switch} is off" in reason


async def test_a_value_that_needs_a_switch_which_is_off_is_rescued(iceberg):
    await iceberg.declare(
        schema="REGISTRY", evolution={"widenType": False, "addNullableColumn": False}
    )
    first = await iceberg.avro(("n", "int"))
    second = await iceberg.avro(("n", "long"), optional("x"))
    await iceberg.deliver(first(n=1), second(n=2, x=None), second(n=3, x="lost?"), second(n=2**31))
    assert await iceberg.column("n") == [1, 2, 3, None]
    assert await iceberg.rescued() == [None, None, {"x": "lost?"}, {"n": 2**31}]


@pytest.mark.parametrize("on", [True, False])
async def test_drop_column(iceberg, on):
    await iceberg.declare(schema="REGISTRY", evolution={"dropColumn": on})
    first = await iceberg.avro(("n", "int"), ("old", "string"))
    await iceberg.deliver(first(n=1, old="a"))
    await iceberg.deliver((await iceberg.avro(("n", "int")))(n=2))
    await iceberg.deliver(first(n=3, old="c"))
    assert await iceberg.column("n") == [1, 2, 3]
    assert await names(iceberg) == (["n"] if on else ["n", "old"])
    assert on or await iceberg.column("old") == ["a", None, "c"]


@pytest.mark.parametrize("on", [True, False])
async def test_rename_column_follows_an_avro_alias(iceberg, on):
    await iceberg.declare(schema="REGISTRY", evolution={"renameColumn": on})
    first = await iceberg.avro(optional("old"))
    await iceberg.deliver(first(old="a"))
    await iceberg.deliver((await iceberg.avro(optional("new", aliases=["old"])))(new="b"))
    await iceberg.deliver(first(old="c"))
    assert await names(iceberg) == (["new"] if on else ["old", "new"])
    assert await iceberg.column("new") == (["a", "b", "c"] if on else [None, "b", None])


async def test_rename_column_follows_a_protobuf_number(iceberg):
    await iceberg.declare(schema="REGISTRY", evolution={"renameColumn": True})
    for name, letter in (("old", b"a"), ("new", b"b")):
        frame = await iceberg.register(
            "PROTOBUF", f'syntax = "proto3"; message M {{ string {name} = 1; }}'
        )
        await iceberg.deliver(frame + b"\x00" + b"\x0a\x01" + letter)
    assert (await names(iceberg), await iceberg.column("new")) == (["new"], ["a", "b"])


@pytest.mark.parametrize("on", [True, False])
async def test_reorder_columns(iceberg, on):
    await iceberg.declare(schema="REGISTRY", evolution={"reorderColumns": on})
    await iceberg.deliver((await iceberg.avro(("a", "int"), ("b", "int")))(a=1, b=2))
    second = await iceberg.avro(optional("c"), ("b", "int"), ("a", "int"))
    await iceberg.deliver(second(a=3, b=4, c="x"))
    assert await names(iceberg) == (["c", "b", "a"] if on else ["a", "b", "c"])
    assert await iceberg.column("a", "b") == [(1, 2), (3, 4)]


async def test_base_schema_version_gives_the_first_columns(iceberg):
    await iceberg.declare(schema="REGISTRY", baseSchemaVersion=2)
    first = await iceberg.avro(("n", "int"), ("oldest", "int"))
    await iceberg.deliver(first(n=1, oldest=1))
    assert (await iceberg.status()).message.startswith("baseSchemaVersion: ")

    await iceberg.avro(optional("base"), ("n", "int"))
    third = await iceberg.avro(("n", "int"), optional("newest"))
    await iceberg.deliver(third(n=3, newest="x"))
    assert (await names(iceberg), await iceberg.column("n")) == (["base", "n", "newest"], [3])
    assert await iceberg.letters("failure_reason") == [
        "its schema version 1 is below baseSchemaVersion 2"
    ]
