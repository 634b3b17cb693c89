import contextlib

import pytest

from tests.support.commits import Background
from tests.support.iceberg_tables import Clock, SqlLake


@pytest.fixture
def lake(tmp_path):
    with contextlib.closing(SqlLake(tmp_path)) as opened:
        yield opened


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def background():
    with Background() as running:
        yield running
