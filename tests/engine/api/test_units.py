import pytest

from lakestream.api import units


@pytest.mark.parametrize("text", ["1ms", "200ms", "1500ms", "30s", "90s", "1m", "1h", "7d"])
def test_a_duration_is_written_as_it_is_read(text):
    assert units.duration_text(units.seconds(text)) == text


@pytest.mark.parametrize("text", ["1", "1025", "4Mi", "900Ki", "10G"])
def test_a_size_is_written_as_it_is_read(text):
    assert units.size_text(units.byte_count(text)) == text
