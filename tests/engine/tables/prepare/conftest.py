"""The fixtures `lake`, which runs a test on every sink, and `iceberg`."""

from tests.support.lake_fixtures import harness, iceberg, iceberg_harness, lake

__all__ = ["harness", "iceberg", "iceberg_harness", "lake"]
