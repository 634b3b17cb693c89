"""Lists every Kafka API that the broker serves, and handles ApiVersions, which advertises them.

To add an API:

1. Write its handler in this package. It takes the `Context`, the decoded request and the version,
   and returns the response as a dict. Field names are those of Kafka's definition, in snake case;
   if kafka-python lacks that definition, put it in `wire/messages/`.
2. Add a row to `APIS`. The dispatcher binds `context.access` to the row's ACL. Reach topics through
   `topic_view.py`, and groups through `context.broker.groups`: both check that access.
3. Add a sample request to `tests/support/api_cases.py`, and a line to `docs/reference/kafka.md`.
"""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from lakestream.api.users import Operation
from lakestream.auth.acl import RequiredAcl
from lakestream.kafka import features
from lakestream.kafka.context import Context
from lakestream.kafka.handlers import (
    cluster,
    configs,
    metadata,
    partitions,
    produce,
    racks,
    replicas,
    sasl,
    topics,
    transaction_admin,
    transactions,
    users,
)
from lakestream.kafka.handlers.groups import admin, classic, consumer, offsets
from lakestream.kafka.handlers.produce import FutureResponse
from lakestream.kafka.limits import ORDINARY, PRODUCE, RequestClass
from lakestream.kafka.wire.codec import Message, Response, key_of
from lakestream.kafka.wire.errors import Code


@dataclass(frozen=True)
class ApiSpec:
    """One row of the table: an API, its versions, its handler and what a caller needs for it."""

    name: str
    min_version: int
    max_version: int
    handler: Callable[[Context, Message, int], Awaitable[Response | FutureResponse]]
    acl: RequiredAcl
    request_class: RequestClass = ORDINARY  # Its size limit and its budget.
    # A pipelined handler returns a future as soon as its request has taken effect, and the next one
    # of its API starts then. A result of None sends no response. Any other request runs alone.
    pipelined: bool = False
    before_login: bool = False

    @functools.cached_property
    def key(self) -> int:
        return key_of(self.name)


async def _api_versions(context: Context, request: Message, version: int) -> Response:
    """`request` is None for a version above ours. The list tells the client what to send."""
    code = Code.UNSUPPORTED_VERSION if request is None else Code.NONE
    levels = features.described(finalized=context.broker.all_upgraded())
    return {"error_code": code, "api_keys": _ADVERTISED, **levels}


_READ, _WRITE, _CREATE = Operation.READ, Operation.WRITE, Operation.CREATE
_DELETE, _DESCRIBE, _ALTER = Operation.DELETE, Operation.DESCRIBE, Operation.ALTER
_NO_ACL = RequiredAcl()  # The handler touches no topic and no group.
_SEES_TOPIC = RequiredAcl(topic=_DESCRIBE)
_TRANSACTOR = RequiredAcl(transactional_id=_WRITE)  # Needed only where a request names an id.
_WRITER = _TRANSACTOR._replace(topic=_WRITE)
_COMMITTER = _TRANSACTOR._replace(group=_READ)
_OBSERVER = RequiredAcl(transactional_id=_DESCRIBE)
_FINDER = _OBSERVER._replace(group=_DESCRIBE)

APIS = (  # In the order of their keys. Each handler's module explains its versions.
    ApiSpec("Produce", 0, 13, produce.handle, _WRITER, PRODUCE, pipelined=True),
    ApiSpec("Fetch", 4, 18, racks.fetch_or_redirect, RequiredAcl(topic=_READ)),
    ApiSpec("ListOffsets", 1, 11, partitions.list_offsets, RequiredAcl(topic=_DESCRIBE)),
    ApiSpec("Metadata", 0, 13, metadata.handle, RequiredAcl(topic=_DESCRIBE, auto_create=_CREATE)),
    ApiSpec(
        "OffsetCommit", 2, 10, offsets.commit, RequiredAcl(group=_READ, topic=_READ), pipelined=True
    ),
    ApiSpec("OffsetFetch", 1, 10, offsets.fetch, RequiredAcl(group=_DESCRIBE, topic=_DESCRIBE)),
    ApiSpec("FindCoordinator", 0, 6, admin.find_coordinator, _FINDER),
    ApiSpec("JoinGroup", 0, 9, classic.join_group, RequiredAcl(group=_READ)),
    ApiSpec("Heartbeat", 0, 4, classic.heartbeat, RequiredAcl(group=_READ)),
    ApiSpec("LeaveGroup", 0, 5, classic.leave_group, RequiredAcl(group=_READ)),
    ApiSpec("SyncGroup", 0, 5, classic.sync_group, RequiredAcl(group=_READ)),
    ApiSpec("DescribeGroups", 0, 6, admin.describe_groups, RequiredAcl(group=_DESCRIBE)),
    ApiSpec("ListGroups", 0, 5, admin.list_groups, RequiredAcl(group=_DESCRIBE)),
    ApiSpec("SaslHandshake", 0, 1, sasl.handshake, _NO_ACL, before_login=True),
    ApiSpec("ApiVersions", 0, 4, _api_versions, _NO_ACL, before_login=True),
    ApiSpec("CreateTopics", 2, 7, topics.create_topics, RequiredAcl(topic=_CREATE)),
    ApiSpec("DeleteTopics", 1, 6, topics.delete_topics, RequiredAcl(topic=_DELETE)),
    ApiSpec("DeleteRecords", 0, 2, partitions.delete_records, RequiredAcl(topic=_DELETE)),
    ApiSpec("InitProducerId", 0, 5, transactions.init_producer_id, _TRANSACTOR),
    ApiSpec("OffsetForLeaderEpoch", 2, 4, partitions.epoch_end, RequiredAcl(topic=_DESCRIBE)),
    ApiSpec("AddPartitionsToTxn", 0, 3, transactions.add_partitions, _WRITER),
    ApiSpec("AddOffsetsToTxn", 0, 4, transactions.add_offsets, _COMMITTER),
    ApiSpec("EndTxn", 0, 5, transactions.end, _TRANSACTOR),
    ApiSpec("WriteTxnMarkers", 1, 2, transaction_admin.write_markers, _WRITER),
    ApiSpec("TxnOffsetCommit", 0, 5, transactions.commit_offsets, _COMMITTER._replace(topic=_READ)),
    ApiSpec("DescribeAcls", 1, 3, users.describe_acls, _NO_ACL),
    ApiSpec("CreateAcls", 1, 3, users.create_acls, _NO_ACL),
    ApiSpec("DeleteAcls", 1, 3, users.delete_acls, _NO_ACL),
    ApiSpec("DescribeConfigs", 1, 4, configs.describe, RequiredAcl(topic=_DESCRIBE)),
    ApiSpec("AlterConfigs", 0, 2, configs.alter, RequiredAcl(topic=_ALTER)),
    ApiSpec("AlterReplicaLogDirs", 1, 2, replicas.alter_log_dirs, _NO_ACL),
    ApiSpec("DescribeLogDirs", 1, 5, partitions.describe_log_dirs, RequiredAcl(topic=_DESCRIBE)),
    ApiSpec("SaslAuthenticate", 0, 2, sasl.authenticate, _NO_ACL, before_login=True),
    ApiSpec("CreatePartitions", 0, 3, topics.create_partitions, RequiredAcl(topic=_ALTER)),
    ApiSpec("CreateDelegationToken", 1, 3, users.refuse_tokens, _NO_ACL),
    ApiSpec("DescribeDelegationToken", 1, 3, users.refuse_tokens, _NO_ACL),
    ApiSpec("DeleteGroups", 0, 2, admin.delete_groups, RequiredAcl(group=_DELETE)),
    ApiSpec("ElectLeaders", 0, 2, replicas.elect_leaders, _SEES_TOPIC),
    ApiSpec("IncrementalAlterConfigs", 0, 1, configs.incremental_alter, RequiredAcl(topic=_ALTER)),
    ApiSpec("AlterPartitionReassignments", 0, 1, replicas.alter_reassignments, _SEES_TOPIC),
    ApiSpec("ListPartitionReassignments", 0, 0, replicas.list_reassignments, _NO_ACL),
    ApiSpec("OffsetDelete", 0, 0, offsets.delete, RequiredAcl(group=_DELETE, topic=_READ)),
    ApiSpec("DescribeClientQuotas", 0, 1, users.describe_quotas, _NO_ACL),
    ApiSpec("AlterClientQuotas", 0, 1, users.alter_quotas, _NO_ACL),
    ApiSpec("DescribeUserScramCredentials", 0, 0, users.describe_credentials, _NO_ACL),
    ApiSpec("AlterUserScramCredentials", 0, 0, users.alter_credentials, _NO_ACL),
    ApiSpec("DescribeQuorum", 0, 2, cluster.describe_quorum, _NO_ACL),
    ApiSpec("UpdateFeatures", 0, 2, cluster.update_features, _NO_ACL),
    ApiSpec("DescribeCluster", 0, 2, metadata.describe_cluster, _NO_ACL),
    ApiSpec("DescribeProducers", 0, 0, partitions.describe_producers, RequiredAcl(topic=_READ)),
    ApiSpec("UnregisterBroker", 0, 0, cluster.unregister_broker, _NO_ACL),
    ApiSpec("DescribeTransactions", 0, 0, transaction_admin.describe_transactions, _OBSERVER),
    ApiSpec("ListTransactions", 0, 2, transaction_admin.list_transactions, _OBSERVER),
    ApiSpec(
        "ConsumerGroupHeartbeat",
        0,
        1,
        consumer.heartbeat,
        RequiredAcl(group=_READ, topic=_DESCRIBE),
    ),
    ApiSpec("ConsumerGroupDescribe", 0, 1, consumer.describe, RequiredAcl(group=_DESCRIBE)),
    ApiSpec("ListConfigResources", 0, 1, configs.list_resources, _SEES_TOPIC),
    ApiSpec("DescribeTopicPartitions", 0, 0, metadata.describe_topic_partitions, _SEES_TOPIC),
)
BY_KEY = {api.key: api for api in APIS}

_ADVERTISED = [
    {"api_key": api.key, "min_version": api.min_version, "max_version": api.max_version}
    for api in APIS
]
