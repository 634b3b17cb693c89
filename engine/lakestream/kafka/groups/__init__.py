"""Consumer groups under the classic protocol."""

from lakestream.kafka.apis import Api, Rule
from lakestream.kafka.groups import committing, directory, membership
from lakestream.kafka.groups.coordinator import GroupCoordinator, running_coordinator

__all__ = ["APIS", "GroupCoordinator", "running_coordinator"]

APIS = (
    Api("FindCoordinator", 0, 6, directory.find_coordinator, Rule.GROUP_DESCRIBE),
    Api("JoinGroup", 0, 9, membership.join_group, Rule.GROUP_READ),
    Api("SyncGroup", 0, 5, membership.sync_group, Rule.GROUP_READ),
    Api("Heartbeat", 0, 4, membership.heartbeat, Rule.GROUP_READ),
    Api("LeaveGroup", 0, 5, membership.leave_group, Rule.GROUP_READ),
    Api("OffsetCommit", 2, 9, committing.offset_commit, Rule.GROUP_READ),
    Api("OffsetFetch", 1, 9, committing.offset_fetch, Rule.GROUP_DESCRIBE),
    Api("OffsetDelete", 0, 0, committing.offset_delete, Rule.GROUP_DELETE),
    Api("ListGroups", 0, 5, directory.list_groups, Rule.GROUP_DESCRIBE),
    Api("DescribeGroups", 0, 6, directory.describe_groups, Rule.GROUP_DESCRIBE),
    Api("DeleteGroups", 0, 2, directory.delete_groups, Rule.GROUP_DELETE),
)
