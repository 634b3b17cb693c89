import pytest

from tests.support import templates
from tests.support.zero_copy import open_lake


@pytest.fixture
async def zero(embedded_stores, sqlite_template, tmp_path):
    templates.copy_on_sqlite(sqlite_template, embedded_stores.metadata)
    async with open_lake(embedded_stores, tmp_path) as lake:
        yield lake
