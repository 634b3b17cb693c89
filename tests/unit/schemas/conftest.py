import pytest

from lakestream.schemas import conversion


@pytest.fixture
def singly(monkeypatch):
    """The values that were parsed one by one, and not in bulk."""
    seen, one_by_one = [], conversion._one_by_one

    def watched(codec, values, positions):
        seen.extend(values.to_pylist())
        return one_by_one(codec, values, positions)

    monkeypatch.setattr(conversion, "_one_by_one", watched)
    return seen
