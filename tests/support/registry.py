"""The built-in registry as a broker serves it, with a client and a table's view of it."""

import asyncio
import contextlib

import aiohttp
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from lakestream.api.streams import StreamSchema
from lakestream.registry.connect import open_registry
from lakestream.schemas.decoder import StreamDecoder
from tests.support.decoding import accounted, column, outcomes
from tests.support.http_port import serving_http

VALUE = SerializationContext("orders", MessageField.VALUE)


@contextlib.asynccontextmanager
async def serving_registry(engine, *, authentication=False):
    """Yields its URL."""
    async with serving_http(engine, authentication=authentication) as url:
        yield f"{url}/registry"


async def as_client(url, act):
    """The client blocks, and the registry runs on this loop."""

    def run():
        with SchemaRegistryClient({"url": url, "max.retries": 0}) as client:
            return act(client)

    return await asyncio.to_thread(run)


def code_of(call, *args, **options):
    with pytest.raises(SchemaRegistryError) as refusal:
        call(*args, **options)
    return refusal.value.error_code


async def ask(url, method="GET", body=None):
    """For what the client has no call for."""
    async with aiohttp.request(method, url, json=body) as answer:
        return await answer.json(content_type=None)


async def table_rows(engine, values):
    async with open_registry(engine.metadata) as registry:
        decoder = StreamDecoder(registry, topic="orders", namespace="shop", schema=StreamSchema())
        return outcomes(accounted(await decoder.values(column(values)), len(values)))
