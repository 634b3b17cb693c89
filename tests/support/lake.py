"""Streams, policies and a compactor that runs only when a test says so."""

import asyncio
import contextlib
import io
import itertools
import json
import struct
import uuid

import fastavro
import msgspec

from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.records import Record
from lakestream.api.streams import StreamSchema
from lakestream.registry.connect import open_registry
from lakestream.roles.compactor import compaction_of, materializer_of
from lakestream.schemas.definitions import Definition
from lakestream.tables import sql
from tests.support.logs import append
from tests.support.scheduling import step_until_idle

T0 = 1_767_225_600_000  # 2026-01-01
UPSERT = {"primaryKey": ["id"], "framework": {"writeMode": "UPSERT"}}
DEBEZIUM = {"framework": {"writeMode": "CDC"}}


def record(value, key=None, at=None, headers=()):
    """A value or key that is not bytes or None is written as JSON."""

    def encoded(part):
        return part if part is None or isinstance(part, bytes) else json.dumps(part).encode()

    return Record(encoded(value), encoded(key), tuple(headers), at)


def change(op, before=None, after=None, key=None):
    """A Debezium event, keyed as its connectors key it."""
    source = {"connector": "postgresql", "table": "customers"}
    event = {"before": before, "after": after, "source": source, "op": op, "ts_ms": T0}
    return record(event, key or ((after or before) and {"id": (after or before)["id"]}))


def values_of(rows, *names):
    """Sorted by partition and offset; one column gives bare values."""
    rows = sorted(rows, key=lambda row: (row["__partition"], row["__offset"]))
    return [row[names[0]] if len(names) == 1 else tuple(row[n] for n in names) for row in rows]


class Lake:
    """One namespace with the table catalog `lake`. The topic is `orders` unless it is named."""

    def __init__(self, engine, registry, harness, secrets):
        self.engine, self.registry, self.harness, self.secrets = engine, registry, harness, secrets
        self.namespace = f"shop_{uuid.uuid4().hex[:8]}"
        self.materializer = materializer_of(engine, registry, interval=0.05, secrets=secrets)
        self._clock = itertools.count(T0)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, engine, harness, folder):
        async with open_registry(engine.metadata) as registry:
            lake = cls(engine, registry, harness, folder)
            await lake.add_catalog("lake", harness.type, harness.connection, harness.secrets)
            try:
                yield lake
            finally:
                await lake.materializer.aclose()

    async def add_catalog(self, name, type_, connection=None, secrets=None, **fields):
        (self.secrets / f"{name}.json").write_text(json.dumps(secrets or {}))
        keys = tuple(secrets or ())
        catalog = TableCatalog(name, type_, connection or {}, secret_keys=keys, **fields)
        await self.engine.catalog.edit(lambda draft: draft.put_table_catalog(catalog))

    def stream(self, topic="orders"):
        return self.engine.catalog.current.topics[topic]

    async def declare(self, topic="orders", partitions=1, schema="JSON", config=None, **policy):
        """`policy` is spelled as in the resource."""
        schema = msgspec.convert(
            {"type": schema} if isinstance(schema, str) else schema, StreamSchema
        )
        await self.engine.catalog.edit(
            lambda draft: draft.create_topic(
                self.namespace, topic, partitions, config, schema=schema, policy=_policy(policy)
            )
        )

    async def set_policy(self, topic="orders", **policy):
        await self.update(topic, policy=_policy(policy))

    async def add_table(self, name, topic="orders", **policy):
        """Gives the stream an additional policy, and by default a table, of that name."""
        identifier = {"tableIdentifier": {"namespace": self.namespace, "name": name}}
        additional = self.stream(topic).additional | {name: _policy(identifier | policy)}
        await self.update(topic, additional=additional)

    async def set_baseline(self, **policy):
        """Without any field, removes it."""

        def edit(draft):
            baseline = _policy(policy) if policy else None
            known = draft.namespace(self.namespace)
            draft.put_namespace(msgspec.structs.replace(known, materialization=baseline))

        await self.engine.catalog.edit(edit)

    async def update(self, topic="orders", **fields):
        await self.engine.catalog.edit(lambda d: d.update_stream(self.stream(topic), **fields))

    async def drop(self, topic="orders"):
        stream = self.stream(topic)
        await self.engine.catalog.edit(
            lambda draft: draft.drop_stream(stream.namespace, stream.name, purge=True)
        )

    async def produce(self, *values, topic="orders", partition=0):
        """Records without a time get ever later ones."""
        records = [value if isinstance(value, Record) else record(value) for value in values]
        records = [
            Record(r.value, r.key, r.headers, r.timestamp or next(self._clock)) for r in records
        ]
        await append(self.engine, self.stream(topic).log_ids[partition], *records)

    async def register(self, type_, text, subject="orders-value"):
        """The five bytes that frame a value of this schema."""
        definition = Definition(type_, text)
        schema_id = await self.registry.declare(subject, self.namespace, definition)
        return struct.pack(">bi", 0, schema_id)

    async def avro(self, *fields, name="Order", part="value"):
        """Registers a record of these fields, and gives the function that writes one."""
        fields = [f if isinstance(f, dict) else {"name": f[0], "type": f[1]} for f in fields]
        schema = {"type": "record", "name": name, "fields": fields}
        frame = await self.register("AVRO", json.dumps(schema), f"orders-{part}")
        parsed = fastavro.parse_schema(schema)

        def write(**value):
            out = io.BytesIO()
            fastavro.schemaless_writer(out, parsed, value)
            return frame + out.getvalue()

        return write

    async def compact(self):
        await compaction_of(self.engine).run()

    async def deliver(self, *values, **where):
        """Produces the values, if any, and brings every table up to date."""
        if values:
            await self.produce(*values, **where)
        await self.compact()
        await step_until_idle(self.engine, self.materializer)

    async def rows(self, table="orders"):
        return await asyncio.to_thread(self.harness.read, self.namespace, table)

    async def column(self, *names, table="orders"):
        return values_of(await self.rows(table) or [], *names)

    async def rescued(self):
        return [text and json.loads(text) for text in await self.column("__rescued")]

    async def by_id(self, name="v", table="orders"):
        rows = await self.rows(table) or []
        found = {row["id"]: row[name] for row in rows}
        assert len(found) == len(rows), "a key occurs twice"
        return found

    async def letters(self, *names, table="orders"):
        return await self.column(*names, table=f"{table}_dlt")

    async def status(self, topic="orders", of=""):
        """`of` names an additional policy."""
        stream, catalog = self.stream(topic), self.engine.catalog.current
        found = await self.engine.metadata.read(sql.statuses, catalog, [stream])
        return found.get(stream.id, {}).get(of)

    async def catalog_status(self, name="lake"):
        catalog = self.engine.catalog.current
        return (await self.engine.metadata.read(sql.catalog_statuses, catalog)).get(name)

    async def bounds(self, topic="orders", partition=0):
        log_id = self.stream(topic).log_ids[partition]
        return (await self.engine.reader.bounds([log_id]))[log_id]


def _policy(fields):
    return msgspec.convert({"catalogRef": "lake", **fields}, MaterializationPolicy)
