import pytest

from tests.support.registry import serving_registry


@pytest.fixture
async def url(embedded_engine):
    async with serving_registry(embedded_engine) as url:
        yield url
