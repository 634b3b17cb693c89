"""The conformance suite: every test runs on SQLite and a folder, and on PostgreSQL and MinIO."""

import pytest

from lakestream import StreamCatalog
from tests.support.lifecycle import compact, objects_after_gc


@pytest.fixture
async def catalog(engine):
    async with StreamCatalog(engine) as opened:
        await opened.create_namespace("shop")
        yield opened


@pytest.fixture
async def log(catalog):
    await catalog.create_stream("shop/orders")
    return await catalog.open_log("shop/orders")


@pytest.fixture
async def elsewhere(stores, engine):
    """The catalog as another process has it: the two share nothing but the stores."""
    async with stores.open() as other:
        yield StreamCatalog(other)


@pytest.fixture
def tiers(engine):
    """Yields once with the records in WAL objects, and once with them only in Parquet."""

    async def each():
        yield "wal"
        await compact(engine)
        assert all(key.startswith("compacted/") for key in await objects_after_gc(engine))
        yield "parquet"

    return each
