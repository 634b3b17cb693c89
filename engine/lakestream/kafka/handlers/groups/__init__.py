"""Consumer groups under the classic protocol."""

from lakestream.groups.coordinator import GroupCoordinator, running_coordinator
from lakestream.kafka.handlers.groups import admin, classic, offsets
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl

__all__ = ["APIS", "GroupCoordinator", "running_coordinator"]

APIS = (
    ApiSpec("FindCoordinator", 0, 6, admin.find_coordinator, RequiredAcl.GROUP_DESCRIBE),
    ApiSpec("JoinGroup", 0, 9, classic.join_group, RequiredAcl.GROUP_READ),
    ApiSpec("SyncGroup", 0, 5, classic.sync_group, RequiredAcl.GROUP_READ),
    ApiSpec("Heartbeat", 0, 4, classic.heartbeat, RequiredAcl.GROUP_READ),
    ApiSpec("LeaveGroup", 0, 5, classic.leave_group, RequiredAcl.GROUP_READ),
    ApiSpec("OffsetCommit", 2, 9, offsets.offset_commit, RequiredAcl.GROUP_READ),
    ApiSpec("OffsetFetch", 1, 9, offsets.offset_fetch, RequiredAcl.GROUP_DESCRIBE),
    ApiSpec("OffsetDelete", 0, 0, offsets.offset_delete, RequiredAcl.GROUP_DELETE),
    ApiSpec("ListGroups", 0, 5, admin.list_groups, RequiredAcl.GROUP_DESCRIBE),
    ApiSpec("DescribeGroups", 0, 6, admin.describe_groups, RequiredAcl.GROUP_DESCRIBE),
    ApiSpec("DeleteGroups", 0, 2, admin.delete_groups, RequiredAcl.GROUP_DELETE),
)
