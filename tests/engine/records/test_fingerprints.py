"""The hash by which key compaction tells keys apart."""

import pyarrow as pa

from lakestream.records import arrow

# From `openssl mac SIPHASH`, for the bytes 0, 1, 2... up to each length.
EXPECTED = {
    0: "a3817f04ba25a8e66df67214c7550293",
    7: "a1f1ebbed8dbc153c0b84aa61ff08239",
    8: "3b62a9ba6258f5610f83e264f31497b4",
    63: "5150d1772f50834a503e069a973fbd7c",
    255: "1c9bb67528165f8e468248e3799b0eab",
}


def test_it_is_siphash_with_128_bits():
    keys = pa.array([b"left out", *(bytes(range(length)) for length in EXPECTED)])
    found = arrow.fingerprints(keys.slice(1), bytes(range(16)))
    assert [words.astype("<u8").tobytes().hex() for words in found] == list(EXPECTED.values())
