"""A cluster of the first release, from this repository's history, rolls to this tree under load.

It must then begin its journal by itself, and outlive its database.
"""

import dataclasses
import functools
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

from lakestream.api import admin
from lakestream.api.policy import MaterializationPolicy, TopicFilter
from lakestream.metadata.cluster import identity as cluster_row
from lakestream.registry.connect import open_registry
from lakestream.roles.admin import admin_of
from lakestream.storage.formats.journal import CHECKPOINTS
from tests.chaos.cluster import Cluster, Node
from tests.chaos.history import check
from tests.chaos.losses import SHORT_FENCE, Losses
from tests.chaos.run import PATIENCE, alone, under_load
from tests.support.manifests import ROOT
from tests.support.waiting import until

RELEASE = "ff93d55a48814849614c43a1b8d55543fa931ed6"
_INITIALISE = """
import asyncio, sys, lakestream
async def main():
    async with lakestream.open(metadata=sys.argv[1], storage=sys.argv[2]):
        pass
asyncio.run(main())
"""


@pytest.fixture
def released(tmp_path_factory):
    """A folder for PYTHONPATH."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        reason = "this checkout lacks the first release's commit: run `git fetch --unshallow`"
        warnings.warn(f"TESTS SKIPPED: {reason}", stacklevel=1)
        pytest.skip(reason)
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    install = "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", target
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, *install, "--python", sys.executable, source], check=True)
    return str(target)


class ReleasedCluster(Cluster):
    def __init__(self, released, stack, folder):
        self.released = released
        super().__init__(stack, folder)

    def _declare(self, bucket, folder):
        environment = self.stores.environment | {"PYTHONPATH": self.released}
        self.stores = stores = dataclasses.replace(self.stores, environment=environment)
        command = [sys.executable, "-c", _INITIALISE, stores.metadata, stores.storage]
        subprocess.run(command, env=environment, check=True)
        super()._declare(bucket, folder)


async def choose_topics(engine):
    """Tries two changes, of which the release would ignore the first."""
    choosy = MaterializationPolicy("lake", topics=TopicFilter(exclude=("secret",)))
    changes = [admin.SetBaseline("bank", choosy), admin.SetBaseline("farm")]
    async with open_registry(engine.metadata) as registry:
        update = await admin_of(engine, registry).apply(changes, admin.Known())
    assert "farm" in update.namespaces
    row = await engine.metadata.read(cluster_row.load)
    return [refusal.message for refusal in update.refusals.values()], row.identity.format


def roll(cluster, workload, history):
    cluster.constants = SHORT_FENCE | {"storage.cluster.upgrade.ROLLBACK_WINDOW": 2}
    for node in cluster.nodes:
        [refusal], number = cluster.run(choose_topics)
        assert (node.role in refusal, number) == (True, 1)
        assert not cluster.bucket.list(CHECKPOINTS)
        old = node.process
        del node.variables["PYTHONPATH"]
        node.constants = cluster.constants
        node.signal(signal.SIGTERM)
        assert old.wait(PATIENCE) == 0
        until(node.answers, timeout=PATIENCE)
        rolled = time.monotonic()
        until(lambda t=rolled: any(w.sent > t and w.offset for w in history.writes))
    # Before `choose_topics`, whose change would raise the format too.
    until(lambda: cluster.bucket.list(CHECKPOINTS), timeout=PATIENCE, what="the first checkpoint")
    assert cluster.run(choose_topics) == ([], 2)

    late = Node("gc", 1, cluster)
    late.constants = {}
    try:
        late.keep_running()
        assert late.process.wait(PATIENCE) != 0
        assert "this cluster has format 2" in late.log()
    finally:
        late.close()

    cluster.stores.environment.pop("PYTHONPATH")
    Losses(cluster, workload, random.Random(0)).take("drop")


@alone
@pytest.mark.timeout(900)
def test_a_cluster_rolls_from_the_release_and_can_then_be_rebuilt(released, tmp_path):
    seed = 2  # An even one has only classic groups, as the release does.
    make_cluster = functools.partial(ReleasedCluster, released)
    history = under_load(make_cluster, roll, seed, tmp_path, rewinding=True)
    assert not check(history)
