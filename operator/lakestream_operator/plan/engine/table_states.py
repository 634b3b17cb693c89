"""Shows the states of tables in the conditions of their policies."""

from collections import Counter
from dataclasses import replace

from lakestream.api import admin
from lakestream.api.catalog import Catalog
from lakestream.api.status import MaterializationState, MaterializationStatus
from lakestream.api.tables import MAIN
from lakestream_operator.plan.conditions import Condition, Health, Reason
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import (
    owner_of,
)
from lakestream_operator.plan.engine.declared import Declared
from lakestream_operator.resources import MaterializationPolicy


def add_table_states(changeset: ChangeSet, policies: Declared[MaterializationPolicy]) -> None:
    """Adds to each policy's condition how many tables it has, and why any has stopped."""
    if not policies.active:
        return
    catalog = changeset.report.catalog
    total: Counter[tuple[str, str]] = Counter()
    running: Counter[tuple[str, str]] = Counter()
    stopped = {}
    for stream_id, progress in changeset.report.progress.items():
        if (stream := catalog.by_id.get(stream_id)) is None:
            continue
        for policy_name, status in statuses_of(progress).items():
            own = stream.namespace, policy_name or owner_of(stream).policy
            baseline = stream.namespace, catalog.namespaces[stream.namespace].policy_owner
            for name in own, baseline:
                total[name] += 1
                running[name] += status.state is MaterializationState.RUNNING
            if status.state is MaterializationState.SUSPENDED:
                stopped[own] = status.message
            declared = stream.additional.get(policy_name, stream.policy)
            if status.rebuild_refused and not (declared and declared.rebuild_token):
                stopped[baseline] = status.message
    for name, policy in policies.active.items():
        condition = changeset.conditions[policy.key]
        if condition.health is Health.READY:
            suspended = Condition(Reason.TABLE_SUSPENDED, stopped.get(name, ""))
            state = suspended if name in stopped else READY
            condition = _missing_topic(changeset.draft, policy) or state
        counts = {"total": total[name], "running": running[name]}
        changeset.conditions[policy.key] = replace(condition, details={"streams": counts})


def statuses_of(progress: admin.Progress) -> dict[str, MaterializationStatus]:
    return ({MAIN: progress.table} if progress.table else {}) | progress.additional


def _missing_topic(catalog: Catalog, policy: MaterializationPolicy) -> Condition | None:
    handling = policy.spec.framework and policy.spec.framework.error_handling
    if not handling or not handling.dlq_topic:
        return None
    namespace, stream = policy.metadata.namespace, catalog.topics.get(handling.dlq_topic)
    if stream and stream.namespace == namespace:
        return None
    path = ("spec", "framework", "errorHandling", "dlqTopic")
    message = f"namespace {namespace} has no topic {handling.dlq_topic}; declare a Stream for it"
    return Condition.at(Reason.TOPIC_NOT_FOUND, path, message)
