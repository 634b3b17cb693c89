"""Produces values with confluent-kafka's serializers, and decodes them as a table would."""

import asyncio

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext

from lakestream.api.streams import StreamSchema
from lakestream.registry.connect import open_registry
from lakestream.schemas.decoder import StreamDecoder
from tests.support.decoding import accounted, column, outcomes

VALUE = SerializationContext("orders", MessageField.VALUE)


async def as_client(url, act):
    """The client blocks, and the registry runs on this loop."""

    def run():
        with SchemaRegistryClient({"url": url, "max.retries": 0}) as client:
            return act(client)

    return await asyncio.to_thread(run)


async def table_rows(engine, values):
    async with open_registry(engine.metadata) as registry:
        decoder = StreamDecoder(registry, topic="orders", namespace="shop", schema=StreamSchema())
        return outcomes(accounted(await decoder.values(column(values)), len(values)))
