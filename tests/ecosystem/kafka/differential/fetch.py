"""Reading a log that grows and is trimmed: Fetch, ListOffsets, DeleteRecords, and epochs."""

from tests.ecosystem.kafka.differential.compare import ABSENT, Known, known_code, with_request
from tests.ecosystem.kafka.differential.pair import NO_SUCH_ID
from tests.ecosystem.kafka.differential.records import YESTERDAY, fetch, produce, some_batch
from tests.support.batches import client_batch

CODECS = ("none", "gzip", "lz4")  # Those that every version can read.
DIFFERENCES = [
    known_code(
        "Leader epochs", "Fetch|ListOffsets|OffsetForLeaderEpoch", "UNKNOWN_LEADER_EPOCH", "NONE"
    ),
    Known(
        "Leader epochs",
        "OffsetForLeaderEpoch",
        "leader_epoch|end_offset",
        -1,
        when=with_request("'leader_epoch': -?1"),
    ),
    Known("Fetch sessions", "Fetch", "session_id", ours=0),
    known_code(
        "zstd", "Fetch", "NONE", "UNSUPPORTED_COMPRESSION_TYPE", lambda found: found.version < 10
    ),
    known_code(
        "Malformed requests",
        "ListOffsets",
        "UNSUPPORTED_VERSION",
        "NONE",
        with_request("'timestamp': -[3-7]"),
    ),
    Known("Named twice", "Fetch|ListOffsets", r"partitions\[0'\]", kafka=ABSENT),
    known_code(
        "Named twice",
        "ListOffsets",
        "INVALID_REQUEST",
        "NONE",
        with_request("-1}, {'timestamp': -2"),
    ),
    Known(
        "Newest record",
        "ListOffsets",
        "offset|timestamp",
        when=with_request("trimmed.*'timestamp': -3"),
    ),
]


def list_offsets(run, name, *partitions, since=0, up_to=99, **fields):
    version = run.version("ListOffsets", since, up_to)
    topics = [{"name": name, "partitions": [*partitions]}]
    return run.ask("ListOffsets", version, replica_id=-1, topics=topics, **fields)


def trim(run, name, offset, partition=0):
    topics = [{"name": name, "partitions": [{"partition_index": partition, "offset": offset}]}]
    run.ask("DeleteRecords", topics=topics)


def epoch_end(run, name, **partition):
    run.ask("OffsetForLeaderEpoch", topics=[{"topic": name, "partitions": [partition]}])


def changing_log(run):
    topic, pick = run.topic(2), run.random.choice
    specials = [(-2, 0), (-3, 7), (-4, 8), (-5, 9), (-6, 11)]  # Each came with a version.
    for turn in range(20):
        produce(run, topic, some_batch(run, CODECS), pick([0, 0, 1]))
        (latest,) = list_offsets(run, topic[0], {"timestamp": -1})["topics"][0]["partitions"]
        end = latest["offset"]
        offset = pick([-1, 0, end, end + 1, *run.random.choices(range(end + 1), k=4)])
        limit = pick([0, 1, 2**20])
        asked = {"fetch_offset": offset, "partition_max_bytes": limit}
        fetch(run, topic, asked, since=4, isolation_level=pick([0, 1]))
        for timestamp, since in (pick(specials), (YESTERDAY + run.random.randrange(-100, 1100), 0)):
            asked = [{"partition_index": p, "timestamp": timestamp} for p in (0, 1)]
            list_offsets(run, topic[0], *asked, since=since, isolation_level=pick([0, 1]))
        if turn == 8:
            specials.remove((-3, 7))  # See `newest_record`.
        if turn >= 8:
            trim(run, topic[0], pick([-2, -1, end + 1, *run.random.choices(range(end + 1), k=3)]))


def newest_record(run):
    topic = run.topic(suffix="trimmed")
    for timestamp in (YESTERDAY + 1, YESTERDAY):
        produce(run, topic, client_batch([(timestamp, None, b"v", ())]))
    trim(run, topic[0], 1)
    list_offsets(run, topic[0], {"timestamp": -3}, since=7)


def odd_requests(run):
    name, _ = topic = run.topic(2)
    produce(run, topic, some_batch(run, CODECS))
    for other, index in ((topic, 2), (topic, -1), ((run.name(), NO_SUCH_ID), 0)):
        fetch(run, other, {"partition": index}, since=4, up_to=12)
        fetch(run, other, {"partition": index}, since=13)
        list_offsets(run, other[0], {"partition_index": index, "timestamp": -1})
        epoch_end(run, other[0], partition=index)
        trim(run, other[0], 0, index)
    for epoch in run.shuffled(-1, 0, 1):
        fetch(run, topic, {"current_leader_epoch": epoch})
        list_offsets(run, name, {"current_leader_epoch": epoch, "timestamp": -1}, since=4)
        epoch_end(run, name, current_leader_epoch=epoch)
        epoch_end(run, name, leader_epoch=epoch)
    for timestamp, up_to in ((-3, 6), (-4, 7), (-5, 8), (-6, 10), (-7, 99)):
        list_offsets(run, name, {"timestamp": timestamp}, up_to=up_to)
    list_offsets(run, name, {"timestamp": -1}, {"timestamp": -2})
    fetch(run, topic, {}, {})
    fetch(run, topic, {}, {"partition": 1}, max_bytes=1)
    fetch(run, topic, {"partition": 1}, min_bytes=1, max_wait_ms=10)
    fetch(run, topic, since=11, rack_id="elsewhere")
    fetch(run, topic, session_epoch=0)
    fetch(run, topic, session_id=12345, session_epoch=1)
    fetch(run, topic, session_id=12345, session_epoch=-1)


def rules(run):
    for policy in ("compact", "compact,delete", ""):
        topic = run.topic(config={"cleanup.policy": policy})
        produce(run, topic, some_batch(run))
        trim(run, topic[0], 1)
    for config in ({"compression.type": "zstd"}, {}):
        topic = run.topic(config=config)
        produce(run, topic, some_batch(run, ["zstd"]))
        fetch(run, topic, since=4, up_to=9)


def play(run):
    for step in run.shuffled(changing_log, newest_record, odd_requests, rules):
        step(run)
