"""Creating, growing, describing and deleting topics."""

from tests.ecosystem.kafka.differential.compare import Known, known_code, with_request
from tests.ecosystem.kafka.differential.pair import NO_SUCH_ID

DIFFERENCES = [
    known_code(
        "Replicas", "CreateTopics", "INVALID_REPLICATION_FACTOR", "NONE", with_request("factor': 3")
    ),
    known_code(
        "Replicas",
        "CreateTopics|CreatePartitions",
        "INVALID_REPLICA_ASSIGNMENT",
        "NONE",
        with_request(r"\[7\]"),
    ),
    known_code("Limits", "CreateTopics", "POLICY_VIOLATION", "INVALID_PARTITIONS"),
    known_code(
        "Topic names", "CreateTopics", "INVALID_TOPIC_EXCEPTION", "NONE", with_request("_x'")
    ),
    Known(
        "Named twice",
        "DeleteTopics",
        r"responses\[.*",
        when=with_request("'name': None.*'name': '"),
    ),
]


def assigned(*brokers, first=0):
    assignments = [{"partition_index": first + n, "broker_ids": b} for n, b in enumerate(brokers)]
    return {"num_partitions": -1, "replication_factor": -1, "assignments": assignments}


VALID = [{}, {"num_partitions": 3}, {"num_partitions": -1, "replication_factor": -1}]
VALID += [assigned([1], [1])]
INVALID = [
    *({"name": name} for name in ("", ".", "..", "a b", "é", "x" * 250)),
    *({"num_partitions": count} for count in (0, -2)),
    *({"replication_factor": factor} for factor in (0, -2)),
    {"num_partitions": 0, "replication_factor": 0},
    {"name": "a b", "replication_factor": 0},
    {"num_partitions": 0, "configs": [{"name": "nope", "value": "1"}]},
    assigned([1], first=1),
    assigned([]),
    assigned([1, 1]),
    assigned([1]) | {"num_partitions": 1},
    assigned([1]) | {"replication_factor": 0},
]
# One of the two would create these, so they are only validated.
CONTESTED = [{"replication_factor": 3}, assigned([7]), {"num_partitions": 10_001}]


def new(run, fields):
    return {"name": run.name(), "num_partitions": 1, "replication_factor": 1, **fields}


def create(run, topics):
    for fields in run.shuffled(*VALID, *INVALID):
        asked, only_check = [new(run, fields)], fields in INVALID and run.random.random() < 0.7
        if topics and run.random.random() < 0.5:
            asked.append(new(run, {**run.random.choice(VALID), "name": run.random.choice(topics)}))
        response = run.ask("CreateTopics", topics=asked, validate_only=only_check)
        topics += (each["name"] for each in response["topics"] if each["error_code"] == "NONE")
    for fields in (*VALID, *CONTESTED):
        run.ask("CreateTopics", topics=[new(run, fields)], validate_only=True)
    twice = new(run, {})
    run.ask("CreateTopics", topics=[twice, new(run, {"num_partitions": 0}), twice])
    run.ask("CreateTopics", topics=[new(run, {"name": topics[0], "replication_factor": 0})])
    run.ask("CreateTopics", topics=[new(run, {"name": f"{run.prefix}.x"})])
    run.ask("CreateTopics", topics=[new(run, {"name": f"{run.prefix}_x"})], validate_only=True)


def grow(run, topics):
    def asked(name, count, brokers=None):
        assignments = None if brokers is None else [{"broker_ids": each} for each in brokers]
        return {"name": name, "count": count, "assignments": assignments}

    name, _ = run.topic(2)
    cases = [(1,), (2,), (-1,), (3,), (3, [[1]]), (4, [[1]]), (3, []), (3, [[]]), (3, [[7]])]
    for case in run.shuffled(*cases):
        run.ask("CreatePartitions", topics=[asked(name, *case)], validate_only=True)
    run.ask("CreatePartitions", topics=[asked(name, 5), asked(name, 6)])
    for other in run.shuffled(run.name(), "a b", run.random.choice(topics)):
        run.ask("CreatePartitions", topics=[asked(other, run.random.randint(1, 5))])


def describe(run, topics):
    def some_names():
        return run.random.choices([*topics, run.name(), "a b"], k=run.random.randint(1, 4))

    known = run.ask("Metadata", 12, topics=[{"name": name} for name in topics])["topics"]
    for _ in run.versions["Metadata"]:
        flags = ("allow_auto_topic_creation", "include_topic_authorized_operations")
        options = {flag: run.random.random() < 0.5 for flag in flags}
        run.ask("Metadata", topics=[{"name": name} for name in some_names()], **options)
    run.ask("Metadata", run.version("Metadata", 1), topics=None, listing=True)
    run.ask("Metadata", 0, topics=[], listing=True)
    run.ask("Metadata", run.version("Metadata", 1), topics=[])
    run.ask("Metadata", run.version("Metadata", 1), topics=[{"name": ""}])
    ids = [{"name": None, "topic_id": each} for each in (known[0]["topic_id"], NO_SUCH_ID)]
    run.ask("Metadata", run.version("Metadata", 12), topics=ids)
    for limit in run.shuffled(0, 1, 2, 3, 2000):
        page = {"topics": [{"name": n} for n in some_names()], "response_partition_limit": limit}
        cursor = None
        while cursor := run.ask("DescribeTopicPartitions", **page, cursor=cursor)["next_cursor"]:
            pass
    for name, index in ((topics[0], -1), (topics[0], 99), (run.name(), 0)):
        cursor = {"topic_name": name, "partition_index": index}
        run.ask("DescribeTopicPartitions", topics=[{"name": topics[0]}], cursor=cursor)
    run.ask("DescribeTopicPartitions", cursor={"topic_name": run.prefix}, listing=True)


def delete(run, topics):
    def by_name(*names):
        run.ask("DeleteTopics", topic_names=[*names], topics=[{"name": name} for name in names])

    by_name(topics[0], topics[0])
    for name in run.shuffled(topics.pop(), topics.pop(), run.name(), "a b"):
        by_name(name)
    name, topic_id = run.topic()
    by_id = {"name": None, "topic_id": topic_id}
    for asked in (
        [{"name": name, "topic_id": topic_id}],
        [{"name": None}],
        [by_id, by_id],
        [by_id, {"name": None, "topic_id": NO_SUCH_ID}],
        [by_id],
    ):
        run.ask("DeleteTopics", 6, topics=asked)
    run.ask("CreateTopics", 7, topics=[new(run, {"name": name})])
    run.ask("Metadata", 12, topics=[by_id])
    by_name(name)
    name, topic_id = run.topic()
    run.ask("DeleteTopics", 6, topics=[{"name": None, "topic_id": topic_id}, {"name": name}])
    run.clear(name)


def play(run):
    topics = []
    for step in (create, *run.shuffled(grow, describe, delete), describe):
        step(run, topics)
