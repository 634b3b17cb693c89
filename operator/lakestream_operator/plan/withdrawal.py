"""Whether a policy whose resource is gone may give way to the one beneath it.

It may not if that would copy records to where they were kept from, or delete what a table has.
"""

import math

from lakestream.api import capabilities
from lakestream.api.catalog import Catalog
from lakestream.api.policy import ErrorMode, MaterializationPolicy, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.safeguards import intended_table
from lakestream.api.streams import Stream
from lakestream_operator.plan.verdicts import Reason, Verdict


def opt_out_kept(name: str) -> Verdict:
    message = (
        f"MaterializationPolicy {name} no longer applies, and the stream still gets no table; "
        "a policy with streamRef gives it one"
    )
    return Verdict(Reason.OPT_OUT_KEPT, message)


def objection(
    name: str, before: Catalog, stream: Stream, after: Resolution | None
) -> Verdict | None:
    """Why policy `name` stays in force for the stream, when `after` would take its place."""
    current = intended_table(before, stream)
    if after is None:
        return None
    if current is None:
        return opt_out_kept(name)
    if current.catalog.name != after.catalog.name:
        effect = f"the policy that would take its place copies the topic to {after.full_name}"
    elif current.table == after.table and (field := _deleting_field(current.policy, after.policy)):
        effect = f"the {field} that would take its place deletes data of {after.full_name}"
    else:
        return None
    message = (
        f"MaterializationPolicy {name} is gone but still applies, since {effect}; "
        "declare the policy that you want"
    )
    return Verdict(Reason.POLICY_KEPT, message)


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
    choices = ("evolution.dropColumn", True), ("framework.errorHandling.mode", ErrorMode.SKIP)
    return next((f for f, value in choices if beneath.get(f) == value != given.get(f)), None)
