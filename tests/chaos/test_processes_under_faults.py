import collections
import os

import pytest

from tests.chaos.history import check
from tests.chaos.run import alone, run

SEEDS = [int(seed) for seed in os.environ.get("CHAOS_SEEDS", "1").split()]
FAULTS = int(os.environ.get("CHAOS_FAULTS", "25"))


@alone
@pytest.mark.timeout(900 + 15 * FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_acknowledged_is_lost_or_doubled(seed, tmp_path):
    history = run(seed, tmp_path, FAULTS, seconds_between=1.5)
    outcomes = collections.Counter(write.outcome for write in history.writes)
    print(
        f"seed {seed}: {len(history.faults)} faults, {dict(outcomes)}, {len(history.reads)} reads"
    )
    ended = collections.Counter(each.outcome for each in history.transactions)
    errors = collections.Counter(each.error for each in history.transactions if each.error)
    print(f"transactions: {dict(ended)}, with the errors {dict(errors)}")
    print(f"offsets that a client itself moved back: {len(history.rewinds)}")
    breaches = check(history)
    kinds = collections.Counter(kind for kind, _ in breaches)
    assert not kinds, f"such as {dict(breaches[::-1])}"
