"""What tools ask about the cluster, its replicas and its users."""

from tests.ecosystem.kafka.differential.compare import ABSENT, Known, known_code
from tests.ecosystem.kafka.differential.records import produce, some_batch
from tests.support.api_cases import ANY_ACL

CHANGES = (
    *("AlterPartitionReassignments", "AlterReplicaLogDirs", "AlterUserScramCredentials"),
    *("AlterClientQuotas", "UpdateFeatures", "UnregisterBroker"),
)
DIFFERENCES = [
    *(known_code("Changes to the cluster", api, ..., "POLICY_VIOLATION") for api in CHANGES),
    Known("APIs", "ApiVersions", r"api_keys\[\d+\]", ours=ABSENT),
    Known("APIs", "ApiVersions", "max_version", when=lambda found: found.ours < found.kafka),
    Known("Authorized operations", "DescribeCluster", "cluster_authorized_operations", 8096, 5376),
    Known("Log directories", "DescribeLogDirs", "total_bytes|usable_bytes", ours=-1),
    Known("Quorum", "DescribeQuorum", "leader_epoch|high_watermark|log_end_offset"),
    Known("Quorum", "DescribeQuorum", r"last_\w+_timestamp", ours=-1),
    Known("Quorum", "DescribeQuorum", r"listeners\[(CONTROLLER|INTERNAL)\]"),
]


def in_each_version(run, api, **fields):
    for version in run.versions[api]:
        run.ask(api, version, **fields)


def cluster(run):
    in_each_version(run, "ApiVersions", client_software_name="test", client_software_version="1")
    in_each_version(run, "DescribeCluster", include_cluster_authorized_operations=True)
    for kind in (2, 9):
        run.ask("DescribeCluster", run.version("DescribeCluster", 1), endpoint_type=kind)
    for name, index in (("__cluster_metadata", 0), ("__cluster_metadata", 1), ("x", 0)):
        topics = [{"topic_name": name, "partitions": [{"partition_index": index}]}]
        in_each_version(run, "DescribeQuorum", topics=topics)
    update = {"feature": "nope.version", "max_version_level": 1}
    in_each_version(run, "UpdateFeatures", feature_updates=[update])
    run.ask("UnregisterBroker", broker_id=77)


def replicas(run):
    name, _ = topic = run.topic(2)
    produce(run, topic, some_batch(run))
    asked = [{"topic": each, "partitions": run.shuffled(0, 1, 2)} for each in (name, run.name())]
    in_each_version(run, "DescribeLogDirs", topics=asked)
    run.ask("DescribeLogDirs", topics=None, listing=True)
    for kind in (0, 1, 9):
        in_each_version(run, "ElectLeaders", election_type=kind, topic_partitions=asked)
    run.ask("ElectLeaders", topic_partitions=None, listing=True)
    for topics in (None, [{"name": each["topic"], "partition_indexes": [0, 2]} for each in asked]):
        run.ask("ListPartitionReassignments", topics=topics)
    for brokers in (None, [1]):
        partitions = [{"partition_index": index, "replicas": brokers} for index in (0, 2)]
        topics = [{"name": each["topic"], "partitions": partitions} for each in asked]
        run.ask("AlterPartitionReassignments", topics=topics)
    move = {"path": "/nowhere", "topics": [{"name": name, "partitions": [0]}]}
    in_each_version(run, "AlterReplicaLogDirs", dirs=[move])


def users(run):
    in_each_version(run, "DescribeAcls", **ANY_ACL)
    in_each_version(run, "DeleteAcls", filters=[ANY_ACL])
    acl = {"resource_type": 2, "resource_name": "t", "principal": "User:u", "host": "*"}
    in_each_version(run, "CreateAcls", creations=[acl | {"operation": 3, "permission_type": 3}])
    for names in (None, [], [{"name": "u"}], [{"name": "u"}, {"name": "u"}]):
        run.ask("DescribeUserScramCredentials", users=names)
    run.ask("AlterUserScramCredentials", deletions=[{"name": "u", "mechanism": 2}])
    for components in ([], [{"entity_type": "user", "match_type": 2, "match": None}]):
        in_each_version(run, "DescribeClientQuotas", components=components)
    quota = {
        "entity": [{"entity_type": "user", "entity_name": "u"}],
        "ops": [{"key": "producer_byte_rate", "value": 1024}],
    }
    in_each_version(run, "AlterClientQuotas", entries=[quota], validate_only=True)
    owner = {"owner_principal_type": None, "owner_principal_name": None}
    in_each_version(run, "CreateDelegationToken", **owner)
    in_each_version(run, "DescribeDelegationToken", owners=None)


def play(run):
    for step in run.shuffled(cluster, replicas, users):
        step(run)
