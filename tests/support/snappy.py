"""Lets kafka-python read snappy with its own framing code, though python-snappy is absent."""

from types import SimpleNamespace

import cramjam
import kafka.codec
import pytest


@pytest.fixture(autouse=True)
def kafka_python_reads_snappy(monkeypatch):
    def decompress(block):
        return bytes(cramjam.snappy.decompress_raw(bytes(block)))

    monkeypatch.setattr(kafka.codec, "snappy", SimpleNamespace(decompress=decompress))
