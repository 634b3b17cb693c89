"""A cluster can move to another bucket for as long as it has stored nothing."""

import contextlib
import signal
from dataclasses import replace

import pytest

from lakestream.api.errors import StoresNotPaired
from lakestream.metadata.cluster import owner
from lakestream.metadata.cluster.processes import Process
from lakestream.repair.relocation import leave_unused_bucket
from tests.support.clients import consume, produce
from tests.support.logs import new_logs
from tests.support.roles import RoleProcess

OWNER = "LakestreamCluster data/demo"


@pytest.mark.long
async def test_an_empty_cluster_moves_with_its_topics_and_then_stays(server_stores):
    mistyped, corrected, third = (
        replace(server_stores, storage=f"{server_stores.storage}-{name}") for name in "abc"
    )
    async with mistyped.open() as engine:
        await engine.metadata.write(owner.claim, OWNER, None, watermark=False)
        await new_logs(engine, topic="orders")

    with RoleProcess("broker", corrected, OWNER=OWNER) as broker:
        produce(broker.address, "orders", [b"first"])
        broker.end(signal.SIGTERM)

    for other, words in ((third, "has no cluster.json"), (mistyped, "belongs to cluster")):
        with pytest.raises(RuntimeError, match=words), RoleProcess("gc", other, OWNER=OWNER):
            pass
    with RoleProcess("broker", corrected, OWNER=OWNER) as broker:
        assert consume(broker.address, "orders", 1, offsets={0: 0}) == [b"first"]


@pytest.mark.parametrize("obstacle", ["another owner", "a live process", "data in the new bucket"])
async def test_an_empty_cluster_does_not_move_past(obstacle, embedded_stores, tmp_path):
    moved = replace(embedded_stores, storage=f"file://{tmp_path}")
    async with embedded_stores.open() as engine, contextlib.AsyncExitStack() as stack:
        holder = "another" if obstacle == "another owner" else OWNER
        await engine.metadata.write(owner.claim, holder, None, watermark=False)
        if obstacle == "a live process":
            await stack.enter_async_context(engine.processes.join(Process("gc")))
        if obstacle == "data in the new bucket":
            (tmp_path / "wal").mkdir()
            (tmp_path / "wal/theirs").write_text("records")
        await leave_unused_bucket(moved.metadata, moved.storage, OWNER)
    with pytest.raises(StoresNotPaired):
        async with moved.open():
            pass
