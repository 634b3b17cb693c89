"""Decides whether a policy whose resource is gone may give way to the baseline or default.

It may not if that would copy records to where they were kept from, uncover what a transform hides,
or delete what a table has.
"""

import math

from lakestream.api import admin, capabilities, policy, transforms
from lakestream.api.catalog import Catalog
from lakestream.api.policy import MaterializationPolicy, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.safeguards import intended_table
from lakestream.api.streams import Stream
from lakestream_operator.plan.conditions import Condition, Reason


def policy_kept(
    name: str, before: Catalog, stream: Stream, after: Resolution | None, report: admin.Report
) -> Condition | None:
    """Says why policy `name` must stay in force for the stream, unless `after` may replace it."""
    current = intended_table(before, stream)
    if after is None or current is None:
        return None
    progress = report.progress.get(stream.id, admin.Progress())
    has_begun = current.table == after.table and any(
        status and status.table == current.full_name and status.last_commit_ms
        for status in (progress.table, *progress.additional.values())
    )
    if current.place != after.place:
        effect = f"the policy that would take its place copies the topic to {after.full_name}"
    elif _uncovers(current.policy, after.policy):
        effect = f"without its transform {after.full_name} would get what that leaves out or masks"
    elif not has_begun and _start(current.policy) not in (None, _start(after.policy)):
        effect = f"the policy that would take its place copies older records to {after.full_name}"
    elif current.table == after.table and (field := _deleting_field(current.policy, after.policy)):
        effect = f"the {field} that would take its place deletes data of {after.full_name}"
    else:
        return None
    message = (
        f"MaterializationPolicy {name} is gone but still applies, since {effect}; "
        "declare the policy that you want"
    )
    return Condition(Reason.POLICY_KEPT, message)


def _uncovers(before: MaterializationPolicy, after: MaterializationPolicy) -> bool:
    def steps(effective: MaterializationPolicy) -> set[tuple[object, ...]]:
        hiding = transforms.steps_of(MaterializationPolicy(transform=effective.transform))
        return {(step.action, step.name, step.text) for step in hiding}

    return not steps(before) <= steps(after)


def _start(effective: MaterializationPolicy) -> tuple[object, ...] | None:
    """Where the policy's table starts in the log, or None if it takes everything."""
    framework = effective.framework or policy.Framework()
    if framework.start_position in (None, policy.StartPosition.EARLIEST):
        return None
    return framework.start_position, framework.start_offset, framework.start_timestamp


def _deleting_field(before: MaterializationPolicy, after: MaterializationPolicy) -> str | None:
    if after.rebuild_token not in (None, "", before.rebuild_token):
        return "rebuildToken"
    old, new = retention_of(before), retention_of(after)
    limits = {
        capabilities.ROW_RETENTION: (old.row_retention_ms, new.row_retention_ms),
        capabilities.MAX_SNAPSHOTS: (old.max_snapshots, new.max_snapshots),
        capabilities.SNAPSHOT_RETENTION: (old.snapshot_retention_ms, new.snapshot_retention_ms),
    }
    for field, (was, becomes) in limits.items():
        if becomes is not None and becomes < (math.inf if was is None else was):
            return field
    given, beneath = capabilities.fields_of(before), capabilities.fields_of(after)
    choices = (
        ("evolution.dropColumn", True),
        ("framework.errorHandling.mode", policy.ErrorMode.SKIP),
    )
    return next((f for f, value in choices if beneath.get(f) == value != given.get(f)), None)
