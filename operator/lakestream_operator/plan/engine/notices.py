"""Shows the engine's notices (see `lakestream.admin.notices`) in the conditions of resources.

A notice says what a safeguard holds back for a stream, or that its table takes records badly. It
goes on the resources that can change that.
"""

from collections import defaultdict
from dataclasses import replace

from lakestream.api.catalog import Catalog
from lakestream.api.status import Notice, NoticeKind
from lakestream.api.streams import Stream
from lakestream_operator.plan.conditions import Condition, Health, Reason
from lakestream_operator.plan.engine.changeset import ChangeSet
from lakestream_operator.plan.engine.convert import owner_of
from lakestream_operator.resources import Key

_SHOWN = 3
# The most pressing first.
_REASONS: dict[str, Reason] = {
    NoticeKind.RECORDS_EXPIRING: Reason.DELETION_PENDING,
    NoticeKind.TABLE_EXPIRING: Reason.DELETION_PENDING,
    NoticeKind.TABLE_HELD: Reason.TABLE_HELD,
    NoticeKind.BAD_RECORDS: Reason.BAD_RECORDS,
    NoticeKind.VALUES_RESCUED: Reason.VALUES_RESCUED,
    NoticeKind.CONFINED: Reason.OPT_OUT_KEPT,
}


def add_notices(changeset: ChangeSet) -> None:
    """Adds each notice to its conditions. A resource that is not Ready keeps its own reason."""
    catalog, found = changeset.report.catalog, defaultdict(list)
    for stream_id, progress in changeset.report.progress.items():
        for notice in progress.notices:
            if notice.kind in _REASONS and (stream := catalog.by_id.get(stream_id)):
                for key in _concerned(catalog, stream, notice, changeset.cluster.key):
                    found[key].append(notice)
    for key, notices in found.items():
        if condition := changeset.conditions.get(key):
            changeset.conditions[key] = _with_notices(condition, notices)


def _with_notices(condition: Condition, notices: list[Notice]) -> Condition:
    notices = sorted(notices, key=lambda notice: list(_REASONS).index(notice.kind))
    said = [notice.message for notice in notices[:_SHOWN]]
    if len(notices) > _SHOWN:
        said.append(f"`lakestream status` lists {len(notices) - _SHOWN:,} more")
    reason = _REASONS[notices[0].kind]
    warns = reason is not Reason.OPT_OUT_KEPT
    if condition.health is not Health.READY:
        reason, said = condition.reason, [condition.message, *said]
    return replace(condition, reason=reason, message=". ".join(said), warns=warns)


def _concerned(catalog: Catalog, stream: Stream, notice: Notice, cluster: Key) -> list[Key]:
    owner, namespace = owner_of(stream), stream.namespace
    keys = [Key("Stream", namespace, owner.name)] if owner.name else []
    if notice.kind == NoticeKind.TABLE_HELD:
        return keys or [cluster]
    baseline = catalog.namespaces[namespace].policy_owner
    inherited = Key("MaterializationPolicy", namespace, baseline) if baseline else cluster
    own = Key("MaterializationPolicy", namespace, notice.policy_name or owner.policy)
    if notice.kind in (NoticeKind.BAD_RECORDS, NoticeKind.VALUES_RESCUED):
        return [*keys, own] if notice.policy_name else keys or [inherited]
    if notice.kind == NoticeKind.TABLE_EXPIRING:
        policy = stream.additional.get(notice.policy_name, stream.policy)
        keys.append(
            own if own.name and policy and policy.table and policy.table.retention else inherited
        )
    return keys
