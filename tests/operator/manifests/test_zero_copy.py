"""What `validate` says of a policy with `zeroCopy`."""

import pytest

from lakestream_operator.plan.dry_run import dry_run
from lakestream_operator.resources import parse
from tests.support.manifests import baseline, catalog, policy, stream

COMPACTED = stream(config={"cleanup.policy": "compact,delete"})
SORTED = [{"column": "id", "direction": "ASC", "nullsFirst": False}]
RULED_OUT = {
    "primaryKey": {"primaryKey": ["id"]},
    "framework.writeMode": {"framework": {"writeMode": "CDC"}},
    "framework.errorHandling.mode": {"framework": {"errorHandling": {"mode": "SKIP"}}},
    "framework.commit.batchSize": {"framework": {"commit": {"batchSize": 5}}},
    "transform.filter": {"transform": {"filter": "id > 1"}},
    "transform.drop": {"transform": {"drop": ["id"]}},
    "columns": {"columns": [{"name": "id", "type": "long"}]},
    "evolution.rescue": {"evolution": {"rescue": False}},
    "baseSchemaVersion": {"baseSchemaVersion": 1},
    "adoptExisting": {"adoptExisting": True},
    "table.sortBy": {"table": {"sortBy": SORTED}},
    "table.partitionBy": {"table": {"partitionBy": [{"column": "id", "transform": "IDENTITY"}]}},
    "table.compression": {"table": {"compression": "GZIP"}},
    "table.targetFileSizeBytes": {"table": {"targetFileSizeBytes": 1000}},
}


def problems(*bodies):
    found = dry_run(map(parse, bodies)).problems
    return [(p.field, p.message) for condition in found.values() for p in condition.problems]


def own(**spec):
    return policy(catalogRef="lake", zeroCopy=True, **spec)


@pytest.mark.parametrize("field", RULED_OUT)
def test_a_field_without_effect_is_refused_by_name(field):
    for refused in (own(**RULED_OUT[field]), baseline(zeroCopy=True, **RULED_OUT[field])):
        [(named, message)] = problems(catalog(), stream(), refused)
        assert named == f"spec.{field}" and message.startswith("a table with zeroCopy ")


def test_what_it_applies_is_accepted():
    framework = {
        "writeMode": "APPEND",
        "paused": False,
        "startPosition": "OFFSET",
        "startOffset": 5,
        "commit": {"interval": "5m", "maxRetries": 1, "retryDelayMs": 1},
    }
    retention = {"snapshotRetentionMs": 1000, "maxSnapshots": 2, "rowRetentionMs": 1000}
    table = {"retention": retention, "compression": "ZSTD"}
    accepted = own(framework=framework, table=table, rebuildToken="a", allowRowLoss="a")
    assert problems(catalog(), stream(), accepted) == []


@pytest.mark.parametrize(
    "other", [{"type": "DELTA"}, {"connection": {"type": "rest", "uri": "http://127.0.0.1:1"}}]
)
def test_only_the_built_in_catalog_will_do(other):
    for refused in (own(), baseline(zeroCopy=True)):
        [(named, message)] = problems(catalog(**other), stream(), refused)
        assert named == "spec.zeroCopy" and "not the built-in Iceberg catalog" in message


def test_a_topic_with_key_compaction_is_refused():
    for refused in (own(), baseline(zeroCopy=True)):
        found = problems(catalog(), COMPACTED, refused)
        assert found and all("cleanup.policy has compact" in message for _, message in found)
    assert problems(catalog(), COMPACTED, baseline(zeroCopy=True), policy(zeroCopy=False)) == []


def test_a_baselines_layout_is_passed_over_and_its_transform_is_not():
    assert problems(catalog(), stream(), baseline(table={"sortBy": SORTED}), own()) == []
    [(named, _)] = problems(catalog(), stream(), baseline(transform={"drop": ["id"]}), own())
    assert named == "spec.transform.drop"


@pytest.mark.parametrize("spec", [{"primaryKey": ["id"]}, {"catalogRef": "delta"}])
def test_a_policy_that_only_inherits_it_is_told_the_way_out(spec):
    bodies = catalog(), catalog("delta", type="DELTA"), stream(), baseline(zeroCopy=True)
    [(_, message)] = problems(*bodies, policy(**spec))
    assert message.endswith("the baseline sets zeroCopy, so give this policy zeroCopy: false")
    assert problems(*bodies, policy(zeroCopy=False, **spec)) == []
