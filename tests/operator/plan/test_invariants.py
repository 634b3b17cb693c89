"""Seeded histories of edits to a few resources that keep running into each other."""

import itertools
import random

from lakestream.api import admin
from lakestream.api.catalog import Draft
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.resources import Key, Stream, parse
from tests.support.manifests import HOME, baseline, catalog, cluster, policy, stream

CLUSTER = Key("LakestreamCluster", HOME, "demo")


def some_resource(rng, known):
    def maybe(**fields):
        return {name: value for name, value in fields.items() if rng.random() < 0.25}

    namespace, name = rng.choice([HOME, "shop"]), rng.choice(["a", "b", "c"])
    lake, kind = rng.choice(["lake", "lake", "pond"]), rng.choice("ssssppppbbcck")
    flaw = rng.choice([{}] * 8 + [{"suspend": True}, {"unknown": 1}])
    if kind == "k":
        return cluster(
            allowedNamespaces=rng.choice([[], ["*"], ["*"]]),
            **maybe(defaultMaterialization={"catalogRef": lake}),
        )
    if kind == "c":
        access = [{"namespace": "shop", "tableNamespaces": ["*"]}]
        return catalog(lake, **maybe(access=access, allowedOverrides=["uri"]), **flaw)
    if kind == "b":
        naming = {"tableNameTemplate": rng.choice(["t", "${stream.logicalName}"])}
        return baseline(
            f"all-{name}", namespace, catalogRef=lake, **maybe(tableNaming=naming), **flaw
        )
    if kind == "p":
        table = {"namespace": HOME, "name": rng.choice(["t", "x_y"])}
        spec = maybe(catalogRef=lake, tableIdentifier=table, connectionOverrides={"uri": "u"})
        flaw = flaw or rng.choice([{}, {}, {"enabled": False}, {"evolution": {"narrowType": True}}])
        return policy(name, namespace, of={"c": "a"}.get(name, name), **spec, **flaw)
    before = known.get(Key("Stream", namespace, name))
    topic = before.topic if isinstance(before, Stream) else rng.choice(["x.y", "x-y", "z"])
    spec = maybe(deletionPolicy="Delete", retention={"time": "unlimited"}, partitions=2)
    return stream(name, namespace, topicName=topic, **spec, **flaw)


def settle(planner, known, report):
    others = [resource for key, resource in known.items() if key != CLUSTER]
    for _ in range(5):
        plan = planner.plan(known[CLUSTER], others, {}, report)
        if not plan.changes:
            return plan, report, Planner().plan(known[CLUSTER], others[::-1], {}, report)
        draft = Draft(report.catalog)
        assert not any(admin.apply(draft, change) for change in plan.changes)
        report = admin.Report(draft)
    raise AssertionError(f"the plan does not settle: {plan.changes}")


def sharing(catalog, declared_only=False):
    """The pairs of streams that resolve to one table."""
    tables = {
        topic.id: (resolved.full_name, resolved.connection)
        for topic in catalog.by_id.values()
        if (resolved := catalog.resolve(topic)) and (topic.owner or not declared_only)
    }
    return {(a, b) for a, b in itertools.permutations(tables, 2) if tables[a] == tables[b]}


def test_any_history_settles_the_same_with_or_without_a_restart():
    reasons = set()
    for seed in range(40):
        rng, planner, report = random.Random(seed), Planner(), admin.Report()
        known = {CLUSTER: parse(cluster(allowedNamespaces=["*"]))}
        for step in range(60):
            body, before, erasable = some_resource(rng, known), report.catalog, None
            key = Key(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
            born = known[key].metadata.uid if key in known else f"{step:03}"
            body["metadata"] |= {"uid": born, "creationTimestamp": born}
            leaving = key in known and key != CLUSTER and rng.random() < 0.4
            known[key] = parse(
                body
                | {"metadata": body["metadata"] | {"deletionTimestamp": "now" if leaving else None}}
            )
            if leaving and body["spec"].get("deletionPolicy") == "Delete":
                erasable = body["spec"]["topicName"]
            if rng.random() < 0.3 and not leaving:
                continue  # Several edits arrive in one pass.
            plan, report, afresh = settle(planner, known, report)
            if leaving:
                assert key not in plan.finalizers
                del known[key]

            where = f"seed {seed}, step {step}"
            assert (afresh.changes, afresh.conditions) == ([], plan.conditions), where
            assert {k for k, r in known.items() if not r.suspended} <= plan.conditions.keys(), where
            now = report.catalog
            lost = {s.topic for s in before.by_id.values() if s.id not in now.by_id}
            assert lost <= {erasable}, where
            # Between topics that no resource declared, the compactor's claim on the table decides.
            assert sharing(now, declared_only=True) <= sharing(before), where
            if not known[CLUSTER].allows("shop") and "shop" in {k.namespace for k in known}:
                assert not any(
                    now.resolve(s) for s in now.by_id.values() if s.namespace == "shop"
                ), where
            reasons |= {condition.reason for condition in plan.conditions.values()}
    assert {"TopicConflict", "TableConflict", "PolicyConflict"} <= reasons
