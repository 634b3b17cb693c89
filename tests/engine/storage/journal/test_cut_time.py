"""A recovery says that all up to a cut's time is exact."""

import time

from lakestream.metadata import dialect
from lakestream.metadata.journal import position, rows


async def test_the_time_of_a_cut_is_not_after_its_snapshot(engine, monkeypatch):
    load, held = position.load, {}

    def load_and_pause(connection):
        found = load(connection)
        if connection is held.get("connection"):
            held["snapshot"] = dialect.now_ms(connection)
            time.sleep(0.05)
        return found

    def cut(connection):
        held["connection"] = connection
        return rows.cut(connection, lambda: lambda _: None)[1]

    monkeypatch.setattr(position, "load", load_and_pause)
    before = await engine.metadata.read(dialect.now_ms)
    assert before - 1 <= (await engine.metadata.scan(cut)).time <= held["snapshot"]
