"""Compatibility and fingerprints, in what holds for every format."""

import json

import pytest

from lakestream.schemas.definitions import Definition, fingerprint, incompatibilities
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import record

ROW = record(a="int")


def test_formats_do_not_mix():
    assert incompatibilities(Definition("JSON", "{}"), Definition("AVRO", '"int"'))


def test_a_check_that_would_take_too_long_is_refused():
    def union(first):
        return json.dumps({"oneOf": [{"const": n} for n in range(first, first + 2000)]})

    with pytest.raises(InvalidSchema, match="takes over 200000 steps"):
        incompatibilities(Definition("JSON", union(0)), Definition("JSON", union(1)))


def test_layout_does_not_make_another_schema():
    spread = json.dumps(dict(reversed(ROW.items())), indent=2)
    prints = [fingerprint(Definition("AVRO", text)) for text in (json.dumps(ROW), spread, '"int"')]
    assert prints[0] == prints[1] != prints[2]
