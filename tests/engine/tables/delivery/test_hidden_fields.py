"""A field that is dropped or masked stays hidden, wherever a schema or a record keeps it."""

import json

import pytest

from tests.support.lake import DEBEZIUM, UPSERT, change, record
from tests.support.transforms import assert_nowhere, transform


def avro_record(name, **fields):
    members = [{"name": field, "type": type_} for field, type_ in fields.items()]
    return {"type": "record", "name": name, "fields": members}


CARD = avro_record("Card", number="string", brand="string")
BANK = avro_record("bank", number="string", bic="string")
BY_CARD = "Card", {"number": "SECRET1", "brand": "visa"}
BY_BANK = "bank", {"number": "SECRET2", "bic": "X"}


async def test_a_drop_reaches_every_branch_of_a_union(iceberg):
    await iceberg.declare(
        schema="REGISTRY", **transform(drop=["pay.NUMBER", "all.number", "by.a.number"])
    )
    write = await iceberg.avro(
        ("pay", ["null", CARD, BANK]),
        ("all", {"type": "array", "items": ["Card", "bank"]}),
        ("by", {"type": "map", "values": ["Card", "bank"]}),
    )
    await iceberg.deliver(write(pay=BY_CARD, all=[BY_CARD, BY_BANK], by={"a": BY_BANK}))
    assert await iceberg.column("pay") == [{"Card": {"brand": "visa"}, "bank": None}]
    await assert_nowhere(iceberg, "SECRET")


async def test_a_mask_and_a_copy_reach_every_branch_of_a_union(iceberg):
    columns = {"copy": "pay", "pay.number": "right(pay.number, 1)"}
    await iceberg.declare(schema="REGISTRY", **transform(None, ["copy.number"], **columns))
    write = await iceberg.avro(("pay", ["null", CARD, BANK]))
    await iceberg.deliver(write(pay=BY_CARD), write(pay=BY_BANK), write(pay=None))
    assert await iceberg.column("pay") == [
        {"Card": {"number": "1", "brand": "visa"}, "bank": None},
        {"Card": None, "bank": {"number": "2", "bic": "X"}},
        None,
    ]
    await assert_nowhere(iceberg, "SECRET")


async def test_a_union_of_whole_records_is_filtered_and_masked(iceberg):
    await iceberg.declare(schema="REGISTRY", **transform("brand = 'v'", number="len(number)"))
    frame = await iceberg.register("AVRO", json.dumps([CARD, BANK]))
    await iceberg.deliver(frame + b"\x00\x0cSECRET\x02v", frame + b"\x02\x0cSECRET\x02X")
    assert await iceberg.column("number", "Card") == [(6, {"brand": "v"})]
    await assert_nowhere(iceberg, "SECRET")


async def test_a_drop_reaches_the_branches_of_a_json_schema_and_what_they_rescue(iceberg):
    def branch(title, other):
        members = {"number": {"type": "integer"}, other: {"type": "string"}}
        return {"title": title, "type": "object", "properties": members, "required": [other]}

    pay = {"oneOf": [branch("Card", "brand"), branch("Bank", "bic")]}
    await iceberg.declare(schema="REGISTRY", **transform(drop=["pay.number"]))
    schema = {"type": "object", "properties": {"pay": pay}}
    frame = await iceberg.register("JSON", json.dumps(schema))
    values = {"number": 987654321987, "brand": "v"}, {"number": "987654321987x", "bic": "X"}
    await iceberg.deliver(*(frame + json.dumps({"pay": each}).encode() for each in values))
    assert len(await iceberg.rows()) == 2
    await assert_nowhere(iceberg, "987654321987")


async def test_a_field_that_is_renamed_with_an_alias_stays_hidden(iceberg):
    await iceberg.declare(schema="REGISTRY", **transform(drop=["card"], pin="len(pin)"))
    old = await iceberg.avro(("card", "string"), ("pin", "string"))
    new = await iceberg.avro(
        {"name": "pan", "type": "string", "aliases": ["card"]},
        {"name": "code", "type": "string", "aliases": ["pin"]},
    )
    await iceberg.deliver(old(card="SECRET", pin="SECRET"), new(pan="SECRET", code="SECRET!"))
    assert await iceberg.column("pin") == [6, 7]
    await assert_nowhere(iceberg, "SECRET")


async def test_a_column_is_dropped_by_the_name_that_the_table_gave_it(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"user": 1, "pin": 1}, {"User": {"ssn": 1, "age": 1}, "PIN": 1})
    await iceberg.set_policy(**transform(drop=["User__2.ssn", "PIN__2"]))
    await iceberg.deliver({"User": {"ssn": "SECRET", "age": 2}, "PIN": "SECRET", "pin": 2})
    await iceberg.deliver({"User": {"ssn": 987654321987, "age": 2}})
    assert (await iceberg.column("pin"))[2] == 2
    await assert_nowhere(iceberg, "SECRET")
    await assert_nowhere(iceberg, "987654321987")


@pytest.mark.parametrize("hints", [[], [{"name": "doc", "type": "json"}]])
async def test_a_member_is_dropped_from_json_text_however_it_is_written(iceberg, hints):
    await iceberg.declare(columns=hints, **transform(drop=["doc.user.pin"]))
    text = '{"user": {"pin": "SECRET", "n": 1}}'
    repeated = '{"user": {"pin": "SECRET"}, "user": {"n": 1}}'
    texts = text, json.dumps(text), "\ufeff" + text, repeated, text.replace("pin", "\\u0070in")
    await iceberg.deliver(*({"doc": each} for each in texts))
    assert all("n" in each for each in await iceberg.column("doc"))
    await assert_nowhere(iceberg, "SECRET")


async def test_the_status_names_the_fields_that_no_record_has_had(iceberg):
    drop = ["crad", "card", "user.ssn", "tags", "copy", "__key"]
    await iceberg.declare(**transform("kind is null", drop, copy="card", mail="md5(mail)"))
    await iceberg.deliver({"Card": "1", "user": {"age": 1}, "tags": []})
    assert (await iceberg.status()).message.endswith("has had: crad, kind, mail, user.ssn")
    await iceberg.deliver({"kind": "x", "mail": "m", "user": {"ssn": 1}})
    assert (await iceberg.status()).message.endswith("has had: crad")
    await iceberg.set_policy(**transform(drop=["card"]))
    await iceberg.deliver({"card": "1"})
    assert (await iceberg.status()).message == ""


async def test_a_history_of_change_events_hides_what_the_baseline_hides_in_their_rows(iceberg):
    await iceberg.declare(**DEBEZIUM)
    masks = {"mail": "len(mail)", "user.pin": "len(user.pin)"}
    await iceberg.set_baseline(**transform(None, ["card"], **masks))
    await iceberg.add_table("history", **transform(id="after.id"))
    old = {"id": 1, "card": "SECRET", "mail": "SECRET", "user": {"pin": "SECRET", "age": 3}}
    new = old | {"mail": None}
    await iceberg.deliver(change("c", None, old), change("u", old, new), change("d", old))
    after = {"id": 1, "user": {"pin": 6, "age": 3}}
    assert await iceberg.column("mail", "id", "after", table="history") == [
        (6, 1, after),
        (None, 1, after),
        (6, None, None),
    ]
    assert "SECRET" not in repr(await iceberg.rows("history"))


async def test_a_json_key_that_has_a_hidden_field_is_not_stored(iceberg):
    await iceberg.declare(**UPSERT, **transform(drop=["mail"]))
    keys = {"id": 1, "Mail": "SECRET"}, {"id": 2}, b"\xff3", {"id": 4, "mail": "SECRET"}
    await iceberg.deliver(*(record({"id": n}, key) for n, key in enumerate(keys, 1)))
    await iceberg.deliver(record(None, keys[3]))
    assert await iceberg.column("id", "__key") == [(1, None), (2, b'{"id": 2}'), (3, b"\xff3")]


async def test_a_copy_of_the_bytes_does_not_get_round_the_baselines_drop(iceberg):
    await iceberg.declare(schema="NONE", **transform(drop=["payload"], body="decode(payload)"))
    await iceberg.set_baseline(**transform(drop=["card"]))
    await iceberg.deliver({"card": "SECRET"})
    await assert_nowhere(iceberg, "SECRET")


@pytest.mark.parametrize("own", [{}, {"transform": {}}])
async def test_a_zero_copy_table_takes_no_record_under_a_baseline_that_hides(iceberg, own):
    await iceberg.declare(zeroCopy=True, **own)
    await iceberg.set_baseline(**transform(drop=["card"]))
    await iceberg.deliver({"card": "SECRET"})
    status = await iceberg.status()
    assert status.state == "SUSPENDED" and "transform" in status.message
    assert await iceberg.rows() is None
