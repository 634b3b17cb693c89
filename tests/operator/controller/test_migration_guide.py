"""Steps of docs/guides/migration.md that could lose records, on a real API server."""

import asyncio
import shlex

from tests.support.manifests import ROOT, as_yaml, cluster, stream
from tests.support.manual import blocks
from tests.support.waiting import eventually

PAGE = ROOT / "docs/guides/migration.md"


async def test_moving_a_stream_to_another_cluster_keeps_the_old_copy(world, tmp_path):
    await world.apply(cluster(), stream(deletionPolicy="Delete"))

    async def is_guarded():
        return (await world.get("Stream", "orders"))["metadata"].get("finalizers")

    await world.condition("Stream", "orders")
    await eventually(is_guarded)
    moved = stream(deletionPolicy="Delete", clusterRef={"name": "full"})
    (tmp_path / "streams.yaml").write_text(as_yaml(moved))
    *_, move, _ = blocks(PAGE, "sh", "From an embedded cluster to a full one")
    for line in move.splitlines():
        if "users.yaml" not in line:
            await asyncio.to_thread(world.plane.kubectl, *shlex.split(line)[1:], cwd=tmp_path)
    await world.condition("Stream", "orders", reason="ClusterNotFound")
    await world.passes()
    assert "orders" in (await world.catalog()).topics
