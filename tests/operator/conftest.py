import pytest

from tests.support.shell import Shell


@pytest.fixture
def shell(tmp_path):
    # Spaces and a percent sign, since the folder's path becomes part of URLs.
    (folder := tmp_path / "my work 100%25").mkdir()
    return Shell(folder)
