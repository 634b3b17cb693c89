"""Topic configs: which are known, which values each takes, and how they are changed."""

import re

from tests.ecosystem.kafka.differential.compare import ABSENT, Known, known_code
from tests.ecosystem.kafka.differential.pair import TOPIC

BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP = 4, 8, 16, 32
SET, DELETE, APPEND, SUBTRACT = range(4)
INTEGERS = [-(2**63), -3, -2, -1, 0, 1, 4, 9, 22, 2**20, 2**24, 2**31 - 9, 2**31 - 1, 2**63 - 1]
ANY_TYPE = ["", "x", "1.5", " 5 ", "+5", str(2**63), None]
WORDS = {
    "cleanup.policy": ["compact", "delete, compact", "delete,delete", "delete,", "Delete"],
    "compression.type": ["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd", "GZIP"],
    "message.timestamp.type": ["CreateTime", "LogAppendTime", "createtime"],
    "min.cleanable.dirty.ratio": ["0", "1", "1.", ".5", "1e-2", "0.1E+1", "-0.1"],
    "leader.replication.throttled.replicas": ["*", "0:1", "0:1, 1:1", "1", "*,0:1"],
}
BY_TYPE = {1: ["true", "FALSE"], 3: INTEGERS, 5: INTEGERS}
EDITS = [
    (SET, "retention.ms", "5000"),
    (SET, "segment.ms", "60000"),
    (SET, "compression.type", "lz4"),
    (SET, "cleanup.policy", "compact"),
    (SET, "min.compaction.lag.ms", "10"),
    (SET, "max.compaction.lag.ms", "5"),
    (SET, "retention.ms", None),
    (SET, "retention.ms", "x"),
    (SET, "nope", "1"),
    (DELETE, "retention.ms", None),
    (DELETE, "cleanup.policy", "x"),
    (DELETE, "nope", None),
    (APPEND, "cleanup.policy", "compact"),
    (APPEND, "cleanup.policy", "x"),
    (APPEND, "cleanup.policy", None),
    (APPEND, "retention.ms", "1"),
    (SUBTRACT, "cleanup.policy", "delete"),
    (SUBTRACT, "cleanup.policy", "x"),
    (9, "retention.ms", "1"),
]
OURS_ALONE = (
    "lakestream.profile|internal.segment.bytes|message.downconversion.enable"
    "|message.format.version|message.timestamp.difference.max.ms"
)
LENIENT = (
    "(compression.type|message.timestamp.type)=(GZIP|createtime)|cleanup.policy=delete,"
    "|compression.gzip.level=0|segment.bytes=22|remote.storage.enable=true"
    "|.*throttled.replicas= ?[0-9]+ ?"
)


def tried(pattern):
    """A `when` for the topic of `values` whose `config=value` matches."""

    def matches(found):
        topics = [each for each in found.request["topics"] if f"[{each['name']}]" in found.path]
        configs = [config for topic in topics for config in topic.get("configs", ())]
        return any(re.fullmatch(pattern, "{name}={value}".format(**each)) for each in configs)

    return matches


DESCRIBING = "CreateTopics|DescribeConfigs"
DIFFERENCES = [
    Known("Topic configs", DESCRIBING, rf"configs\[({OURS_ALONE})\]", kafka=ABSENT),
    Known("Topic configs", DESCRIBING, r"configs\[min.insync.replicas\].config_source", 3, 5),
    Known("Topic configs", "DescribeConfigs", r"synonyms\[(log.)?retention.bytes\]"),
    Known(
        "Future timestamps",
        DESCRIBING,
        r"configs\[message.timestamp.after.max.ms\].value",
        "3600000",
        str(2**63 - 1),
    ),
    known_code("Config values", "CreateTopics", "INVALID_CONFIG", "NONE", tried(LENIENT)),
    known_code("Limits", "CreateTopics", "NONE", "INVALID_CONFIG", tried("max.message.bytes=21.*")),
    Known("Other configs", "DescribeConfigs", r"results\[(4|8|16|32):1?\].configs\[.*"),
    Known(
        "Changes to the cluster",
        "IncrementalAlterConfigs",
        r"responses\[4:1\].error_code",
        "NONE",
        "INVALID_REQUEST",
    ),
    Known(
        "Named twice", "DescribeConfigs", r"results\[.*'\].error_code", "NONE", "INVALID_REQUEST"
    ),
    known_code(
        "Malformed requests", "IncrementalAlterConfigs", "UNKNOWN_SERVER_ERROR", "INVALID_REQUEST"
    ),
]


def resource(name, kind=TOPIC, **fields):
    return {"resource_type": kind, "resource_name": name, **fields}


def describe(run, *resources, version=None, **options):
    asked = [{"configuration_keys": None, **each} for each in resources]
    return run.ask("DescribeConfigs", version, resources=asked, **options)["results"]


def values(run, topic):
    """Tries each config that Kafka has, as a topic that is named after the config and value."""
    for config in describe(run, resource(topic), version=4)[0]["configs"]:
        name = config["name"]
        options = [
            config["value"],
            *ANY_TYPE,
            *WORDS.get(name, BY_TYPE.get(config["config_type"], ())),
        ]
        asked = [
            {
                "name": f"{name}-{n}",
                "num_partitions": 1,
                "replication_factor": 1,
                "configs": [{"name": name, "value": None if value is None else str(value)}],
            }
            for n, value in enumerate(options)
        ]
        version = run.version("CreateTopics", up_to=4)  # Later ones send every config back.
        run.ask("CreateTopics", version, topics=asked, validate_only=True)


def edits(run, topic):
    for edit in run.shuffled(*EDITS):
        chosen = [edit, *run.random.sample(EDITS[:6], run.random.randint(0, 1))]
        entries = [{"config_operation": op, "name": name, "value": v} for op, name, v in chosen]
        asked = [resource(topic, configs=entries)]
        run.ask("IncrementalAlterConfigs", resources=asked, validate_only=run.random.random() < 0.3)
        describe(run, resource(topic, configuration_keys=[name for _, name, _ in chosen]))
    for _, *edit in run.shuffled(*EDITS[:9]):
        chosen = [edit, *(each[1:] for each in run.random.sample(EDITS[:6], 2))]
        entries = [{"name": name, "value": value} for name, value in chosen]
        asked = [resource(topic, configs=entries)]
        run.ask("AlterConfigs", resources=asked, validate_only=run.random.random() < 0.3)
        describe(run, resource(topic))


def resources(run, topic):
    describe(run, resource(topic, configuration_keys=["retention.bytes"]), include_synonyms=True)
    describe(run, resource(topic, configuration_keys=[]), resource(topic))
    unknown = [resource(run.name()), resource("a b"), resource(""), resource("x", 99)]
    unknown += [resource(n, kind) for n in ("7", "x") for kind in (BROKER, BROKER_LOGGER)]
    for each in run.shuffled(*unknown):
        describe(run, each)
        for api in ("AlterConfigs", "IncrementalAlterConfigs"):
            run.ask(api, resources=[each], validate_only=True)
    # Kafka never responds to a change that names a resource twice, so that is not tried.
    for kind in run.shuffled(BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP):
        describe(run, resource("1", kind), resource("", kind))
    change = resource("1", BROKER, configs=[{"name": "log.retention.ms", "value": "1000"}])
    run.ask("IncrementalAlterConfigs", resources=[change], validate_only=True)
    run.ask("ListConfigResources", 0)
    for kinds in run.shuffled([], [TOPIC], [BROKER, GROUP], [CLIENT_METRICS], [TOPIC, 99]):
        run.ask("ListConfigResources", 1, resource_types=kinds, listing=True)


def play(run):
    topic, _ = run.topic()
    for step in run.shuffled(values, edits, resources):
        step(run, topic)
