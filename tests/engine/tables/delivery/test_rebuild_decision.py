"""Every case of the decision about a table's life, from values alone."""

import dataclasses

import pytest
from msgspec.structs import replace

from lakestream.api.capabilities import BUILT_IN
from lakestream.api.logs import Bounds
from lakestream.api.policy import MaterializationPolicy, WriteMode
from lakestream.tables.delivery import rebuild
from lakestream.tables.delivery.rebuild import Action, Facts, LogFacts
from lakestream.tables.state import Progress
from lakestream.tables.toolkit.claim import Claim
from lakestream.tables.toolkit.settings import effective_policy

POLICY = effective_policy(MaterializationPolicy("lake"), BUILT_IN["ICEBERG"])
OURS = Claim("cluster", "shop", "orders", "g1", "id", rebuild_token="1", adopted=False)
UNSEEN = Progress("t", "target", "1", start_rule="EARLIEST 0")
SEEN = replace(UNSEEN, generation="g1", offsets={0: 10})
UPSERT = {"write_mode": WriteMode.UPSERT, "key": ("id",)}
BY_RECORD_KEY = UPSERT | {"key": ("__key",)}
FOREIGN, LETTERS = {"topic": "other"}, {"dead_letters": True}


def decide(saved=SEEN, claim=(), new=(), policy=(), exists=True, **facts):
    """`claim`, `new` and `policy` are the fields that differ; a claim of None is no claim."""
    return rebuild.decide(
        saved,
        None if claim is None else replace(OURS, **dict(claim)),
        dataclasses.replace(POLICY, **dict(policy)),
        replace(OURS, generation="", rebuild_token=saved.rebuild_token, **dict(new)),
        Facts("T", exists, **facts),
    )


def rebuilding(former=SEEN, **fields):
    return replace(UNSEEN, rebuild_token="2", superseded=former, **fields)


def bounds(start=0, partitions=1):
    log = Bounds(**dict.fromkeys(Bounds._fields, 10) | {"start": start})
    return dict.fromkeys(range(partitions), log)


WHOLE, TRIMMED = LogFacts(bounds(), {0: 0}), LogFacts(bounds(4), {})
INHERITING = replace(SEEN, rebuild_token="2", inheriting=True)
LATEST = {"start_rule": "LATEST 0", "origin": {0: 10}}
OFFSET = {"start_rule": "OFFSET 3", "origin": {0: 3}}
ADOPTING = {"policy": {"adopt": True}}

# Each with the action, or with part of the reason for a refusal.
CASES = {
    "no table yet": (decide(UNSEEN, claim=None, exists=False), Action.CREATE),
    "dropped": (decide(claim=None, exists=False), "T was dropped; set a new rebuildToken"),
    "dropped, new token": (decide(rebuilding(), claim=None, exists=False), Action.CREATE),
    "dropped dead letters": (decide(claim=None, new=LETTERS, exists=False), Action.CREATE),
    "emptied": (decide(UNSEEN, claim={"provisional": True}, new=UPSERT), Action.CREATE),
    "unclaimed": (decide(UNSEEN, claim=None), "not made by this cluster; set adoptExisting"),
    "unclaimed, adopting": (decide(UNSEEN, claim=None, **ADOPTING), Action.ADOPT),
    "another cluster's": (decide(UNSEEN, claim={"cluster": "x"}), "to another cluster; set"),
    "abandoned": (decide(UNSEEN, claim=FOREIGN), "belongs to the stream shop/other; set"),
    "abandoned, adopting": (decide(UNSEEN, claim=FOREIGN, **ADOPTING), Action.ADOPT),
    "in use": (decide(UNSEEN, claim=FOREIGN, in_use=True, **ADOPTING), "tableIdentifier"),
    "dead letters": (decide(UNSEEN, claim=LETTERS), "holds the dead letters of the stream"),
    "taken over": (decide(claim=FOREIGN, **ADOPTING), "T was replaced, and now belongs to"),
    "foreign, new token": (decide(rebuilding(), claim=FOREIGN, **ADOPTING), Action.ADOPT),
    "up to date": (decide(offsets={0: 10}), Action.RESUME),
    "ahead": (decide(offsets={0: 12}), Action.RESUME),
    "behind": (decide(offsets={0: 9}), "rolled back: partition 0 went from offset 10 to 9"),
    "no offsets": (decide(offsets={}), "went from offset 10 to 0"),
    "another generation": (decide(claim={"generation": "g2"}, offsets={}), Action.RESUME),
    "recreated topic": (decide(UNSEEN, claim={"stream_id": "x"}, offsets={}), Action.RESUME),
    "another mode": (decide(new=UPSERT), "framework.writeMode: T was written as APPEND"),
    "another key": (decide(claim=UPSERT, new=BY_RECORD_KEY), "primaryKey: T is keyed by ['id']"),
    "key left out": (
        decide(claim=UPSERT, new=UPSERT | {"key": ()}, offsets={0: 10}),
        Action.RESUME,
    ),
    "no token": (decide(replace(UNSEEN, rebuild_token=""), offsets={}), Action.RESUME),
    "former token": (
        decide(rebuilding(), claim={"former_tokens": ("2",)}, offsets={}),
        Action.RESUME,
    ),
    "inheriting": (decide(INHERITING), Action.INHERIT),
    "inherited": (decide(INHERITING, claim={"rebuild_token": "2"}, offsets={0: 10}), Action.RESUME),
    "token went back": (decide(claim={"rebuild_token": "0"}), "has another rebuildToken ('0')"),
    "whole log": (decide(rebuilding(), new=UPSERT, log=WHOLE), Action.REBUILD),
    "trimmed": (decide(rebuilding(), log=TRIMMED), "no longer has offsets 0 to 3 of partition"),
    "trimmed below the table": (
        decide(rebuilding(replace(SEEN, first={0: 4})), log=TRIMMED),
        Action.REBUILD,
    ),
    "trimmed, contents unknown": (
        decide(rebuilding(None), log=LogFacts(bounds(4, partitions=7), {})),
        "of partition 4, offsets of 2 more partitions; go back",
    ),
    "key compacted": (
        decide(rebuilding(), log=LogFacts(bounds(), {0: 3})),
        "the log no longer has 3 of offsets 0 to 9 of partition 0",
    ),
    "loss allowed": (decide(rebuilding(), policy={"allow_row_loss": "2"}), Action.REBUILD),
    "another loss allowed": (
        decide(rebuilding(), policy={"allow_row_loss": "1"}, log=TRIMMED),
        "or set allowRowLoss: '2'",
    ),
    "nothing to lose": (decide(rebuilding(), claim={"provisional": True}), Action.REBUILD),
    "adopted": (decide(rebuilding(), claim={"adopted": True}, log=WHOLE), "was adopted"),
    "perhaps adopted": (
        decide(rebuilding(), claim={"adopted": None}, log=WHOLE, **ADOPTING),
        "was adopted",
    ),
    "not adopted": (decide(rebuilding(), log=WHOLE, **ADOPTING), Action.REBUILD),
    "earlier topic": (decide(rebuilding(), claim={"stream_id": "x"}, log=WHOLE), "earlier"),
    "start with the token": (decide(rebuilding(**OFFSET), log=WHOLE), Action.REBUILD),
    "start before the token": (
        decide(rebuilding(replace(SEEN, declared_rule="OFFSET 3"), **OFFSET), log=WHOLE),
        "startPosition OFFSET passes over offsets 0 to 2",
    ),
    "latest all along": (
        decide(rebuilding(replace(SEEN, start_rule="LATEST 0"), **LATEST), log=WHOLE),
        "startPosition LATEST passes over offsets 0 to 9",
    ),
}


@pytest.mark.parametrize(("decision", "expected"), CASES.values(), ids=CASES)
def test_the_decision(decision, expected):
    assert not decision.tentative
    if isinstance(expected, Action):
        assert (decision.action, decision.reason) == (expected, "")
    else:
        assert decision.action is Action.REFUSE
        assert expected in decision.reason


def test_to_resume_or_rebuild_is_tentative_without_its_facts():
    assert decide() == (Action.RESUME, "", True)
    assert decide(rebuilding()) == (Action.REBUILD, "", True)


@pytest.mark.parametrize(
    ("claim", "start", "counted"), [({}, 0, {0: 0}), ({}, 4, {}), (BY_RECORD_KEY, 0, {})]
)
def test_records_are_counted_only_where_that_can_show_a_loss(claim, start, counted):
    assert rebuild.offsets_to_count(rebuilding(), replace(OURS, **claim), bounds(start)) == counted


@pytest.mark.parametrize(("former", "guarded"), [(None, True), (UNSEEN, True), (SEEN, False)])
def test_dead_letters_are_guarded_unless_their_table_was_given_up(former, guarded):
    assert rebuild.guards_dead_letters(rebuilding(former)) == guarded
