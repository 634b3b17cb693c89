"""A test that takes `lake` runs on every sink with a harness; one that takes `iceberg`, on that."""

import importlib

import pytest

from tests.support.lake import Lake
from tests.support.manifests import ROOT

SINKS = sorted(path.stem for path in (ROOT / "tests/support/harnesses").glob("[!_]*.py"))


def _harness(name, request, tmp_path):
    module = importlib.import_module(f"tests.support.harnesses.{name}")
    return module.harness(request, tmp_path)


@pytest.fixture(params=SINKS)
def harness(request, tmp_path):
    yield from _harness(request.param, request, tmp_path)


@pytest.fixture
def iceberg_harness(request, tmp_path):
    yield from _harness("iceberg", request, tmp_path)


@pytest.fixture
async def lake(harness, embedded_engine, tmp_path):
    async with Lake.open(embedded_engine, harness, tmp_path) as opened:
        yield opened


@pytest.fixture
async def iceberg(iceberg_harness, embedded_engine, tmp_path):
    async with Lake.open(embedded_engine, iceberg_harness, tmp_path) as opened:
        yield opened
