import pytest

from lakestream.schemas.columns import convert


@pytest.fixture
def singly(monkeypatch):
    """The values that were parsed one by one, and not in bulk."""
    seen, one_by_one = [], convert._one_by_one

    def watched(codec, values, positions):
        seen.extend(values.to_pylist())
        return one_by_one(codec, values, positions)

    monkeypatch.setattr(convert, "_one_by_one", watched)
    return seen
