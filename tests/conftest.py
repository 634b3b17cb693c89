"""Fixtures for every test. Servers start on first need, once for each worker."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support import templates
from tests.support.security import Authority
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores

# A developer's own account and settings must never reach a test.
for _name in list(os.environ):
    if _name.startswith(("AWS_", "LAKESTREAM_")):
        del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")
# Hypothesis also draws constants from whichever of our modules a worker happens to have imported,
# so the examples of a seeded test would depend on the tests that ran before it.
providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Unity Catalog's tables are the Delta sink's, so `make test` runs only its basic suites."""
    for item in items:
        sink = item.callspec.params.get("harness") if hasattr(item, "callspec") else None
        if sink == "unity" and item.path.stem not in ("test_behaviour", "test_contract"):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def postgres():
    """Shared: a test that stops a server starts a `Postgres()` of its own."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    """Shared: a test that stops a server starts a `Minio()` of its own."""
    with Minio() as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    return templates.initialised(Stores.embedded(tmp_path_factory.mktemp("template")).metadata)


@pytest.fixture(scope="session")
def postgres_template(postgres):
    return templates.initialised(postgres.new_database())


@pytest.fixture
def postgres_url(postgres, request):
    """Empty, unless a fixture opens an engine on it before the test begins."""
    if {"engine", "server_engine"} & set(request.fixturenames):
        url = templates.copy_on_postgresql(request.getfixturevalue("postgres_template"), postgres)
    else:
        url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def s3(minio, monkeypatch):
    """A fresh bucket, whose AWS_* variables are set for the length of the test."""
    bucket = minio.new_bucket()
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.fixture
def embedded_stores(tmp_path_factory, request):
    """Empty, unless a fixture opens an engine on them before the test begins."""
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    if {"engine", "embedded_engine"} & set(request.fixturenames):
        templates.copy_on_sqlite(request.getfixturevalue("sqlite_template"), stores.metadata)
    return stores


@pytest.fixture
def server_stores(postgres_url, s3):
    return Stores(postgres_url, f"{s3.url}/lakestream", s3.environment)


@pytest.fixture(params=["embedded", "server"])
def stores(request):
    """SQLite and a folder, then PostgreSQL and MinIO."""
    return request.getfixturevalue(f"{request.param}_stores")


@pytest.fixture
async def engine(stores):
    async with stores.open() as opened:
        yield opened


@pytest.fixture
async def embedded_engine(embedded_stores):
    async with embedded_stores.open() as opened:
        yield opened


@pytest.fixture
async def server_engine(server_stores):
    async with server_stores.open() as opened:
        yield opened


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))
