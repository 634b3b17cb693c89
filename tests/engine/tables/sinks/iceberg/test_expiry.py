"""How long snapshots stay, and the times that they are given."""

import random

import pytest
from pyiceberg.table.snapshots import Snapshot, SnapshotLogEntry

from lakestream.tables.sink import CommitConflict
from lakestream.tables.sinks.iceberg import expiry, layout
from lakestream.tables.sinks.iceberg.updates import apply_updates
from tests.support.commits import NAME, ORDERS, commit, orders
from tests.support.iceberg_tables import DAY_MS, HOUR_MS

AGE = "history.expire.max-snapshot-age-ms"
MINUTE_MS = 60_000


def kept_for(lake, every_ms, limit=None):
    """How far back the table's history would reach, after ten days with a commit so often."""
    metadata, count = lake.theirs().metadata, 10 * DAY_MS // every_ms
    line = [
        Snapshot(
            snapshot_id=n,
            parent_snapshot_id=n - 1,
            sequence_number=n,
            timestamp_ms=n * every_ms,
            manifest_list="",
        )
        for n in range(count + 1)
    ]
    main = metadata.refs["main"].model_copy(update={"snapshot_id": count})
    metadata = metadata.model_copy(update={"snapshots": line, "refs": {"main": main}})
    expired = expiry.due(metadata, count * every_ms, limit).snapshots
    assert expired == list(range(len(expired)))
    return (count - len(expired)) * every_ms


def adopted(lake, properties):
    lake.catalog.create_namespace(NAME.namespace)
    lake.catalog.create_table((NAME.namespace, NAME.name), ORDERS, properties=properties)
    lake.load().set_claim("ours")


def as_the_release_left_it(lake):
    with lake.theirs().transaction() as edit:
        edit.remove_properties(layout.ORIGIN)


@pytest.mark.parametrize("release", [False, True], ids=["made now", "made by the release"])
def test_our_table_keeps_six_hours_and_a_quiet_one_a_day(lake, release):
    commit(lake.create())
    if release:
        as_the_release_left_it(lake)
    assert kept_for(lake, MINUTE_MS) == 6 * HOUR_MS
    assert kept_for(lake, HOUR_MS) == DAY_MS


def test_a_stated_age_holds_and_a_count_only_when_declared(lake):
    commit(lake.create(snapshot_retention_ms=7 * DAY_MS))
    assert kept_for(lake, MINUTE_MS) == 7 * DAY_MS
    assert kept_for(lake, MINUTE_MS, limit=100) == 89 * MINUTE_MS


@pytest.mark.parametrize(
    ("properties", "release", "days"),
    [({}, False, 5), ({}, True, 5), (layout.AT_CREATION, False, 5), ({AGE: 8 * DAY_MS}, True, 8)],
)
def test_an_adopted_table_follows_its_own_settings_or_icebergs(lake, properties, release, days):
    adopted(lake, {name: str(value) for name, value in properties.items()})
    if release:
        as_the_release_left_it(lake)
    assert kept_for(lake, 10 * MINUTE_MS) == days * DAY_MS


def test_an_adopted_tables_own_age_comes_back_when_the_policy_drops_its(lake):
    adopted(lake, {AGE: str(8 * DAY_MS)})
    for declared in (36_500 * DAY_MS, DAY_MS):
        lake.arranged(snapshot_retention_ms=declared).upkeep()
    assert kept_for(lake, HOUR_MS) == DAY_MS
    lake.arranged()
    assert kept_for(lake, HOUR_MS) == 8 * DAY_MS
    assert "lakestream.overridden" not in lake.theirs().properties


def test_the_age_of_main_wins_over_the_tables_and_outlasts_commits(lake):
    commit(lake.create(snapshot_retention_ms=0))
    refs = lake.theirs().manage_snapshots()
    refs.create_branch(lake.snapshot_ids()[0], "main", max_snapshot_age_ms=3 * DAY_MS).commit()
    commit(lake.load())
    assert kept_for(lake, HOUR_MS) == 3 * DAY_MS


def test_not_every_commit_is_followed_by_an_expiry(lake, clock):
    table, counts = lake.create(snapshot_retention_ms=HOUR_MS), []
    for minute in range(4):
        clock.ahead_ms = minute * 4 * MINUTE_MS
        commit(table)
    for minute in (66, 69, 71):
        clock.ahead_ms = minute * MINUTE_MS
        table.upkeep()
        counts.append(len(lake.snapshot_ids()))
    assert counts == [4, 4, 2]


def test_a_tag_that_is_set_during_an_expiry_stays(lake):
    table = lake.create(max_snapshots=1)
    commit(table, orders([1]))
    commit(table, orders([2]))
    lake.theirs().manage_snapshots().create_tag(lake.snapshot_ids()[0], "audit").commit()
    with pytest.raises(CommitConflict):
        table.upkeep()
    assert lake.theirs().scan().use_ref("audit").to_arrow()["id"].to_pylist() == [1]


def test_expiry_among_tags_and_branches_deletes_just_what_nothing_needs(lake):
    chance, tags = random.Random(0), []
    lake.create(key=("id",))
    for n in range(24):
        commit(lake.load(key=("id",)), orders(chance.sample(range(8), 2)))
        refs, some = lake.theirs().manage_snapshots(), chance.choice(lake.snapshot_ids())
        if n % 3 == 0:
            refs.create_tag(some, f"tag{n}").commit()
            tags.append(f"tag{n}")
        elif n % 7 == 0:
            refs.create_branch(some, "trial", min_snapshots_to_keep=2).commit()
        elif n % 4 == 0:
            refs.remove_tag(tags.pop(chance.randrange(len(tags)))).commit()
        lake.restarted().load(key=("id",), max_snapshots=4).upkeep()
        assert {p for p in lake.on_disk() ^ lake.referenced() if not p.endswith(".json")} == set()


def test_times_never_go_back(lake, clock):
    table = lake.create(max_snapshots=3)
    for n in range(4):
        clock.ahead_ms = 0 if n % 2 else 90_000
        commit(table, orders([n]))
        table.upkeep()
        metadata = lake.theirs().metadata
        for log in (metadata.snapshot_log, metadata.metadata_log, metadata.snapshots):
            times = [*(entry.timestamp_ms for entry in log), metadata.last_updated_ms]
            assert times == sorted(times)


def test_a_log_whose_times_went_back_is_mended(lake):
    commit(lake.create())
    metadata, (only,) = lake.theirs().metadata, lake.snapshot_ids()
    log = [SnapshotLogEntry(snapshot_id=only, timestamp_ms=ms) for ms in (90_000, 1, 90_001)]
    after = apply_updates(metadata.model_copy(update={"snapshot_log": log}), "before.json", [])
    assert [entry.timestamp_ms for entry in after.snapshot_log] == [90_000, 90_000, 90_001]
