"""A transform outlasts a policy that is deleted or has become invalid."""

import pytest

from lakestream.api import safeguards, tables, transforms
from tests.support.manifests import baseline, catalog, cluster, policy, stream
from tests.support.transforms import transform

MASK = transform(drop=["card"])


def hidden(operator, table=0):
    found = tables.tables_of(operator.catalog, operator.topic())[table]
    return [step.name for step in transforms.steps_of(found.resolution.policy)]


async def test_a_deleted_policy_is_kept_until_another_is_declared(operator):
    await operator.apply(catalog(), baseline(), stream(), policy(**MASK))
    await operator.remove(policy())
    assert (hidden(operator), operator.reasons(stream())) == (["card"], ["PolicyKept"])
    await operator.apply(policy())
    assert (hidden(operator), operator.reasons(stream())) == ([], ["Applied"])


async def test_a_later_baseline_does_not_uncover_what_a_deleted_policy_hid(operator):
    await operator.apply(catalog(), stream(), policy(catalogRef="lake", **MASK))
    await operator.remove(policy())
    await operator.apply(baseline())
    assert hidden(operator) == ["card"]


@pytest.mark.parametrize("beneath", [[], [cluster(defaultMaterialization={"catalogRef": "lake"})]])
async def test_a_deleted_baseline_uncovers_nothing(operator, beneath):
    await operator.apply(*beneath, catalog(), baseline(**MASK), stream(), policy(catalogRef="lake"))
    await operator.remove(baseline())
    assert hidden(operator) == ["card"]
    await operator.apply(baseline())
    assert hidden(operator) == []


async def test_a_new_baseline_lifts_the_clusters_transform_only_if_it_says_so(operator):
    default = cluster(defaultMaterialization={"catalogRef": "lake", **MASK})
    await operator.apply(default, catalog(), stream())
    await operator.apply(baseline())
    assert hidden(operator) == ["card"]
    await operator.apply(baseline(transform={}))
    assert hidden(operator) == []


@pytest.mark.parametrize("make", [baseline, policy])
async def test_an_invalid_edit_is_refused_by_name_and_uncovers_nothing(operator, make):
    await operator.apply(catalog(), stream(), baseline(), make(**MASK))
    await operator.apply(make(**transform("now() > __timestamp")))
    assert (hidden(operator), operator.reasons(make())) == (["card"], ["FieldRefused"])


async def test_a_table_waits_for_a_first_policy_whose_mask_is_refused(operator):
    await operator.apply(catalog(), stream(), baseline())
    await operator.apply(policy(**transform(card="sha512(card)")))
    assert operator.table() is None


@pytest.mark.parametrize("own", [[], [policy(catalogRef="lake")]])
async def test_tables_wait_for_a_first_baseline_whose_mask_is_refused(operator, own):
    default = cluster(defaultMaterialization={"catalogRef": "lake"})
    await operator.apply(default, catalog(), stream(), *own)
    await operator.apply(baseline(**transform(card="sha512(card)")))
    assert operator.table() is None
    assert safeguards.waits_for_table(operator.catalog, operator.topic())
    await operator.apply(baseline(**MASK))
    assert (hidden(operator), operator.reasons(stream())) == (["card"], ["Applied"])


async def test_the_default_applies_again_once_a_refused_baseline_is_deleted(operator):
    default = cluster(defaultMaterialization={"catalogRef": "lake", **MASK})
    await operator.apply(default, catalog(), stream())
    await operator.apply(baseline(**transform(pin="sha512(pin)")))
    await operator.remove(baseline())
    assert hidden(operator) == ["card"]


async def test_tables_wait_for_a_first_default_whose_mask_is_refused(operator):
    refused = cluster(defaultMaterialization={"catalogRef": "lake", **transform(a="sha512(a)")})
    await operator.apply(refused, catalog(), stream(), policy(catalogRef="lake"))
    assert operator.table() is None
    await operator.apply(cluster(defaultMaterialization={"catalogRef": "lake", **MASK}))
    assert hidden(operator) == ["card"]


@pytest.mark.parametrize("make", [baseline, policy])
async def test_a_table_waits_for_a_first_policy_that_has_a_mask_and_is_invalid(operator, make):
    await operator.apply(
        cluster(defaultMaterialization={"catalogRef": "lake"}), catalog(), stream()
    )
    for mend in (operator.remove, operator.apply):
        await operator.apply(make(**MASK, framework={"writeMode": "APEND"}))
        assert operator.table() is None
        await mend(make(**MASK))
        assert hidden(operator) == ["card"] * (mend == operator.apply)
