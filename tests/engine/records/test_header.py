"""A checksum that is joined from a batch's own equals one that reads every byte."""

import random

import google_crc32c
import pytest

from lakestream.records import header
from tests.support.batches import client_batch


@pytest.mark.parametrize("size", [0, 1, 255, 65_536, 1_000_003])
@pytest.mark.parametrize("before", [b"", b"earlier bytes"])
def test_a_checksum_extends_over_a_batch(size, before):
    batch = client_batch([(0, None, random.Random(size).randbytes(size), ())])
    joined = header.extend_checksum(google_crc32c.value(before), memoryview(batch))
    assert joined == google_crc32c.value(before + bytes(batch))
