"""Consumer groups under the classic protocol."""

from lakestream.groups.coordinator import GroupCoordinator, running_coordinator
from lakestream.kafka.handlers.groups import admin, classic, offsets
from lakestream.kafka.handlers.spec import Api, Rule

__all__ = ["APIS", "GroupCoordinator", "running_coordinator"]

APIS = (
    Api("FindCoordinator", 0, 6, admin.find_coordinator, Rule.GROUP_DESCRIBE),
    Api("JoinGroup", 0, 9, classic.join_group, Rule.GROUP_READ),
    Api("SyncGroup", 0, 5, classic.sync_group, Rule.GROUP_READ),
    Api("Heartbeat", 0, 4, classic.heartbeat, Rule.GROUP_READ),
    Api("LeaveGroup", 0, 5, classic.leave_group, Rule.GROUP_READ),
    Api("OffsetCommit", 2, 9, offsets.offset_commit, Rule.GROUP_READ),
    Api("OffsetFetch", 1, 9, offsets.offset_fetch, Rule.GROUP_DESCRIBE),
    Api("OffsetDelete", 0, 0, offsets.offset_delete, Rule.GROUP_DELETE),
    Api("ListGroups", 0, 5, admin.list_groups, Rule.GROUP_DESCRIBE),
    Api("DescribeGroups", 0, 6, admin.describe_groups, Rule.GROUP_DESCRIBE),
    Api("DeleteGroups", 0, 2, admin.delete_groups, Rule.GROUP_DELETE),
)
