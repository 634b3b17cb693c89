"""The database is dropped, restored and failed over under load, and rebuilt from the bucket."""

import collections
import functools
import os
import random

import pytest

from tests.chaos.cluster import Cluster
from tests.chaos.history import check
from tests.chaos.losses import SHORT_FENCE, Losses
from tests.chaos.run import alone, under_load, warm_up

SEEDS = [int(seed) for seed in os.environ.get("CHAOS_SEEDS", "1").split()]
# A loss may meet a checkpoint under way, and the segments that follow a dump are soon pruned.
CONSTANTS = SHORT_FENCE | {"storage.journal.checkpoints.INTERVAL_MS": 4000}


def tail_of(history, loss):
    """What became of the records that were acknowledged after the last cut."""
    kept = {record_id for log in history.logs.values() for _, record_id in log}
    fates = collections.Counter()
    for write in history.writes:
        if not write.is_promised or write.partition[0] in history.expiring_topics:
            continue
        if write.transaction:
            fates["undone"] += loss.may_undo(write.transaction) and write.id not in kept
        elif loss.took(write):
            fates["salvaged" if write.id in kept else "lost"] += 1
    return fates


@alone
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long
def test_all_up_to_the_last_cut_returns_and_no_offset_has_two_values(seed, tmp_path):
    def inflict(cluster, workload, history):
        warm_up(cluster, history)
        Losses(cluster, workload, random.Random(seed)).inflict()

    make_cluster = functools.partial(Cluster, constants=CONSTANTS, brokers=2, compactors=1)
    history = under_load(make_cluster, inflict, seed, tmp_path, rewinding=True, pause=0.05)
    print(f"seed {seed}: {sum(write.is_promised for write in history.writes)} acknowledged")
    tails = [tail_of(history, loss) for loss in history.losses]
    for loss, tail in zip(history.losses, tails, strict=True):
        print(f"{loss.name}: the cut was {loss.time - loss.cut:.2f} s old; after it {dict(tail)}")
    errors = collections.Counter(each.error for each in history.transactions if each.error)
    print(f"transactions: {len(history.transactions)}, with the errors {dict(errors)}")
    breaches = check(history)
    kinds = collections.Counter(kind for kind, _ in breaches)
    assert not kinds, f"such as {dict(breaches[::-1])}"
    assert any(tail["salvaged"] for tail in tails)
