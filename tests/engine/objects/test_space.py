"""The ballast file that a volume gets when it is low on space."""

import shutil
from types import SimpleNamespace

from lakestream.api.units import MIB
from lakestream.objects.space import DiskReserve


def test_writers_that_find_it_missing_together_lay_it_down_once(tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=16 * MIB, free=8 * MIB)
    )
    ballast = tmp_path / ".reserve"
    first, second = DiskReserve(ballast), DiskReserve(ballast)
    look = first._held

    def overtaken():
        held = look()
        second.keep()
        return held

    first._held = overtaken
    first.keep()
    assert ballast.stat().st_size == MIB
