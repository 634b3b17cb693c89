"""A Stream's own schema gives way to the source's ids, as long as no record can have named it."""

import json

from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.schemas.source import register_definition
from tests.support.clients import produce
from tests.support.mirrors import avro, framed, register, registry
from tests.support.waiting import until


def declare(target, topic, schema):
    """Does what the admin API does for a Stream, and again in each audit. Returns the id."""
    declared = StreamSchema(SchemaType.AVRO, json.dumps(schema))

    async def apply(engine):
        if topic not in engine.catalog.current.topics:
            await engine.catalog.edit(lambda d: d.create_topic("default", topic, schema=declared))
        own = BuiltinRegistry(engine.metadata)
        return await register_definition(own, topic=topic, namespace="default", schema=declared)

    return target.run(apply)


def versions(broker, subject):
    found = (each for each in registry(broker.url, "/schemas") if each["subject"] == subject)
    return [(each["version"], each["id"], json.loads(each["schema"])) for each in found]


def test_streams_that_came_first_do_not_stall_the_mirror(source, origin, target):
    old, new, later = avro("Order", "a"), avro("Order", "a", "b"), avro("Later", "x")
    assert [register(origin.url, "orders-value", each) for each in (old, new)] == [1, 2]
    produce(source.address, source.create("orders"), [framed(1, old, a=1), framed(2, new, b=2)])
    assert [declare(target, "orders", new), declare(target, "later", later)] == [1, 2]

    target.mirror(source.address, "orders", source={"registry_url": f"{origin.url}/registry"})
    target.reaches("orders", 2)
    assert declare(target, "orders", new) == 2
    assert versions(target, "orders-value") == versions(origin, "orders-value")
    [(number, moved, schema)] = versions(target, "later-value")
    assert (number, schema) == (1, later) and moved == declare(target, "later", later) > 2
    until(lambda: not target.status().schemas_message)


def test_a_definition_that_the_source_lacks_leaves_it_the_next_version(source, origin, target):
    old, own, new = avro("Order", "a"), avro("Order", "a", "own"), avro("Order", "a", "b")
    register(origin.url, "orders-value", old)
    produce(source.address, source.create("orders"), [framed(1, old, a=1)])
    declare(target, "orders", own)
    target.mirror(source.address, source={"registry_url": f"{origin.url}/registry"})
    target.reaches("orders", 1)
    declare(target, "orders", own)

    produce(source.address, "orders", [framed(register(origin.url, "orders-value", new), new, b=2)])
    target.reaches("orders", 2)
    declare(target, "orders", own)
    *copied, (number, _, schema) = versions(target, "orders-value")
    assert (copied, number, schema) == (versions(origin, "orders-value"), 3, own)


def test_an_id_that_records_may_name_stays_and_no_cache_outlives_it(source, origin, target):
    mine, theirs = avro("Mine", "m"), avro("Order", "a")
    assert declare(target, "mine", mine) == register(origin.url, "orders-value", theirs) == 1
    produce(target.address, "mine", [framed(1, mine, m=1)])
    produce(source.address, source.create("orders"), [framed(1, theirs, a=1)])
    of_compactor = BuiltinRegistry(target.engine.metadata)

    def decoded_with():
        found = target.run(lambda _: of_compactor.by_ids([1], "orders-value", "default"))
        return json.loads(found[1].definition.text)

    target.mirror(source.address, source={"registry_url": f"{origin.url}/registry"})
    target.topic("orders", "Failed", "id 1, of subject orders-value, stands for another")
    assert decoded_with() == mine
    for query in ("", "?permanent=true"):
        registry(target.url, f"/subjects/mine-value{query}", method="DELETE")
    target.reaches("orders", 1)
    assert decoded_with() == theirs
