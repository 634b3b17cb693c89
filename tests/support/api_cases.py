"""One request of each Kafka API, valid in every version, and what a user needs for it."""

import re
from collections import namedtuple

from lakestream.api.records import Record
from lakestream.api.users import Operation
from lakestream.kafka.wire.errors import Code
from lakestream.records import batches

READ, WRITE, CREATE, DELETE, DESCRIBE, ALTER = Operation
BATCH = batches.encode([Record(b"intruder")])

# The topic and the group under test share a name.
Target = namedtuple("Target", "name id")
# `needs` is what a user must hold, all of it. `gets` is the code of a request that is allowed.
Case = namedtuple("Case", "needs request gets", defaults=[Code.NONE])


def topics(name, key="partitions", **partition):
    return [{"name": name, key: [partition]}]


def member(**fields):
    return lambda t: {"group_id": t.name, "member_id": "nobody", **fields}


def configs(**config):
    return lambda t: {"resources": [{"resource_type": 2, "resource_name": t.name, **config}]}


def offset_fetch(t):
    wanted = [{"name": t.name, "partition_indexes": [0]}]
    group = {"group_id": t.name, "topics": wanted}
    return {**group, "groups": [group | {"topics": [wanted[0] | {"topic_id": t.id}]}]}


RETENTION = [{"name": "retention.ms", "value": "1"}]
REFUSED = Code.POLICY_VIOLATION
ANY_ACL = {
    **dict.fromkeys(("resource_type_filter", "pattern_type_filter"), 1),
    **dict.fromkeys(("operation", "permission_type"), 1),
    **dict.fromkeys(("resource_name_filter", "principal_filter", "host_filter")),
}
BEFORE_LOGIN = {"ApiVersions", "SaslHandshake", "SaslAuthenticate"}
CASES = {
    "DescribeCluster": Case({}, lambda t: {}),
    "ConsumerGroupHeartbeat": Case(
        {"group": READ, "topic": DESCRIBE},
        lambda t: member(member_epoch=1, subscribed_topic_names=[t.name])(t),
        Code.GROUP_ID_NOT_FOUND,
    ),
    "ConsumerGroupDescribe": Case(
        {"group": DESCRIBE}, lambda t: {"group_ids": [t.name]}, Code.GROUP_ID_NOT_FOUND
    ),
    "InitProducerId": Case({}, lambda t: {"transactional_id": None}),
    "Produce": Case(
        {"topic": WRITE},
        lambda t: {
            "acks": -1,
            "timeout_ms": 60_000,
            "topic_data": [
                {"name": t.name, "topic_id": t.id, "partition_data": [{"records": BATCH}]}
            ],
        },
    ),
    "Fetch": Case(
        {"topic": READ},
        lambda t: {"topics": [{"topic": t.name, "topic_id": t.id, "partitions": [{}]}]},
    ),
    "ListOffsets": Case({"topic": DESCRIBE}, lambda t: {"topics": topics(t.name, timestamp=-1)}),
    "Metadata": Case({"topic": DESCRIBE}, lambda t: {"topics": [{"name": t.name}]}),
    "OffsetForLeaderEpoch": Case(
        {"topic": DESCRIBE}, lambda t: {"topics": [{"topic": t.name, "partitions": [{}]}]}
    ),
    "DescribeProducers": Case(
        {"topic": READ}, lambda t: {"topics": [{"name": t.name, "partition_indexes": [0]}]}
    ),
    "CreateTopics": Case(
        {"topic": CREATE},
        lambda t: {"topics": [{"name": t.name, "num_partitions": 1, "replication_factor": 1}]},
        Code.TOPIC_ALREADY_EXISTS,
    ),
    "DeleteTopics": Case(
        {"topic": DELETE},
        lambda t: {"topic_names": [t.name], "topics": [{"name": None, "topic_id": t.id}]},
    ),
    "DeleteRecords": Case({"topic": DELETE}, lambda t: {"topics": topics(t.name, offset=1)}),
    "CreatePartitions": Case(
        {"topic": ALTER}, lambda t: {"topics": [{"name": t.name, "count": 2, "assignments": None}]}
    ),
    "DescribeConfigs": Case({"topic": DESCRIBE}, configs(configuration_keys=None)),
    "AlterConfigs": Case({"topic": ALTER}, configs(configs=RETENTION)),
    "IncrementalAlterConfigs": Case({"topic": ALTER}, configs(configs=RETENTION)),
    "FindCoordinator": Case(
        {"group": DESCRIBE}, lambda t: {"key": t.name, "coordinator_keys": [t.name]}
    ),
    "JoinGroup": Case(
        {"group": READ},
        member(member_id="", session_timeout_ms=6000, protocol_type="x", protocols=[{"name": "y"}]),
        Code.MEMBER_ID_REQUIRED,
    ),
    "SyncGroup": Case({"group": READ}, member(), Code.UNKNOWN_MEMBER_ID),
    "Heartbeat": Case({"group": READ}, member(), Code.UNKNOWN_MEMBER_ID),
    "LeaveGroup": Case({"group": READ}, member(members=[{}]), Code.UNKNOWN_MEMBER_ID),
    "OffsetCommit": Case(
        {"group": READ, "topic": READ},
        lambda t: {
            "group_id": t.name,
            "topics": [topics(t.name, committed_offset=0)[0] | {"topic_id": t.id}],
        },
    ),
    "OffsetFetch": Case({"group": DESCRIBE, "topic": DESCRIBE}, offset_fetch),
    "OffsetDelete": Case(
        {"group": DELETE, "topic": READ}, lambda t: {"group_id": t.name, "topics": topics(t.name)}
    ),
    "DescribeGroups": Case({"group": DESCRIBE}, lambda t: {"groups": [t.name]}),
    # What these need on their transactional id is in tests/engine/transactions/test_access.py.
    "AddPartitionsToTxn": Case(
        {"topic": WRITE},
        lambda t: {
            "v3_and_below_transactional_id": t.name,
            "v3_and_below_topics": [{"name": t.name, "partitions": [0]}],
        },
        Code.INVALID_PRODUCER_ID_MAPPING,
    ),
    "AddOffsetsToTxn": Case(
        {"group": READ},
        lambda t: {"transactional_id": t.name, "group_id": t.name},
        Code.INVALID_PRODUCER_ID_MAPPING,
    ),
    "TxnOffsetCommit": Case(
        {"group": READ, "topic": READ},
        lambda t: {"transactional_id": t.name, "group_id": t.name, "topics": topics(t.name)},
        Code.INVALID_PRODUCER_ID_MAPPING,
    ),
    "EndTxn": Case({}, lambda t: {"transactional_id": t.name}, Code.INVALID_PRODUCER_ID_MAPPING),
    "WriteTxnMarkers": Case(
        {"topic": WRITE},
        lambda t: {"markers": [{"topics": [{"name": t.name, "partition_indexes": [0]}]}]},
    ),
    "DescribeTransactions": Case(
        {}, lambda t: {"transactional_ids": [t.name]}, Code.TRANSACTIONAL_ID_NOT_FOUND
    ),
    "ListTransactions": Case({}, lambda t: {}),
    "DeleteGroups": Case({"group": DELETE}, lambda t: {"groups_names": [t.name]}),
    "DescribeTopicPartitions": Case({"topic": DESCRIBE}, lambda t: {"topics": [{"name": t.name}]}),
    "ElectLeaders": Case(
        {"topic": DESCRIBE},
        lambda t: {"topic_partitions": [{"topic": t.name, "partitions": [0]}]},
        Code.ELECTION_NOT_NEEDED,
    ),
    "AlterPartitionReassignments": Case(
        {"topic": DESCRIBE}, lambda t: {"topics": topics(t.name, replicas=[0])}, REFUSED
    ),
    "ListPartitionReassignments": Case({}, lambda t: {}),
    "AlterReplicaLogDirs": Case(
        {}, lambda t: {"dirs": [{"topics": [{"partitions": [0]}]}]}, REFUSED
    ),
    "DescribeAcls": Case({}, lambda t: ANY_ACL),
    "CreateAcls": Case({}, lambda t: {"creations": [{}]}, REFUSED),
    "DeleteAcls": Case({}, lambda t: {"filters": [ANY_ACL]}, REFUSED),
    "DescribeUserScramCredentials": Case({}, lambda t: {}),
    "AlterUserScramCredentials": Case({}, lambda t: {"deletions": [{"name": "u"}]}, REFUSED),
    "DescribeClientQuotas": Case({}, lambda t: {}),
    "AlterClientQuotas": Case({}, lambda t: {"entries": [{}]}, REFUSED),
    "CreateDelegationToken": Case({}, lambda t: {}, Code.DELEGATION_TOKEN_AUTH_DISABLED),
    "DescribeDelegationToken": Case({}, lambda t: {}, Code.DELEGATION_TOKEN_AUTH_DISABLED),
    "DescribeQuorum": Case(
        {}, lambda t: {"topics": [{"topic_name": "__cluster_metadata", "partitions": [{}]}]}
    ),
    "UpdateFeatures": Case({}, lambda t: {}, REFUSED),
    "UnregisterBroker": Case({}, lambda t: {}, REFUSED),
}
# These refuse nothing, and leave out what the caller may not describe.
LISTINGS = {
    "Metadata": Case({"topic": DESCRIBE}, lambda t: {"topics": None}),
    "DescribeLogDirs": Case({"topic": DESCRIBE}, lambda t: {"topics": None}),
    "DescribeTopicPartitions": Case({"topic": DESCRIBE}, lambda t: {}),
    "ElectLeaders": Case({"topic": DESCRIBE}, lambda t: {"topic_partitions": None}),
    "ListConfigResources": Case({"topic": DESCRIBE}, lambda t: {"resource_types": [2]}),
    "ListGroups": Case({"group": DESCRIBE}, lambda t: {}),
}


def codes(reply):
    """Every error code anywhere in a response."""
    found = re.findall(r"error_code=(-?\d+)", repr(reply))
    return {Code(int(code)) for code in found} - {Code.NONE}
