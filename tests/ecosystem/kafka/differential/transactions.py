"""Transactions in both protocols: their records and offsets, fencing, and what tools ask."""

from tests.ecosystem.kafka.differential.compare import ABSENT, Known, known_code, with_request
from tests.ecosystem.kafka.differential.fetch import list_offsets, trim
from tests.ecosystem.kafka.differential.offsets import committed
from tests.ecosystem.kafka.differential.records import some_batch
from tests.ecosystem.kafka.differential.transactional import (
    COMMITTED,
    UNCOMMITTED,
    Partition,
    Producer,
)
from tests.support.batches import client_batch

NO_SUCH_PRODUCER = 10**9
DIFFERENCES = [
    Known(
        "Markers",
        "ListOffsets",
        "offset",
        when=lambda f: "marked'" in repr(f.request) and f.kafka == f.ours + 1,
    ),
    Known("Markers", "DescribeProducers", "coordinator_epoch", 0, -1),
    Known("Markers", "DescribeProducers", "last_sequence", kafka=-1),
    Known("Markers", "DescribeProducers", "producer_epoch", when=lambda f: f.kafka > f.ours),
    Known(
        "Markers",
        "DescribeProducers",
        r"active_producers\[\d+\]",
        ours=ABSENT,
        when=lambda found: found.kafka["last_sequence"] == -1,
    ),
    Known("Aborted records", "Fetch", "records", ours=(), when=with_request("aborted'.*level': 0")),
    known_code("Fencing", "InitProducerId", "CONCURRENT_TRANSACTIONS", ...),
    Known(
        "Fencing",
        "DescribeTransactions",
        "transaction_state|producer_epoch|topics.*",
        when=with_request("haunted'"),
    ),
    Known(
        "Offsets in a transaction",
        "DescribeTransactions",
        r"topics\[__consumer_offsets\]",
        ours=ABSENT,
    ),
    known_code(
        "Wrong transactional ids",
        "TxnOffsetCommit",
        "NONE",
        "INVALID_PRODUCER_ID_MAPPING",
        with_request("unknown'"),
    ),
    known_code(
        "Wrong transactional ids",
        "TxnOffsetCommit",
        "NONE",
        "INVALID_REQUEST",
        with_request("transactional_id': ''"),
    ),
    known_code(
        "Wrong transactional ids",
        "Produce",
        "INVALID_REQUEST",
        "TRANSACTIONAL_ID_AUTHORIZATION_FAILED",
        with_request("transactional_id': ''"),
    ),
    known_code("Plain batches", "Produce", "INVALID_TXN_STATE", "NONE", with_request("mixing'")),
    Known(
        "Aborts by a tool",
        "DescribeTransactions",
        "transaction_state|producer_epoch|topics.*",
        when=with_request("hanging'"),
    ),
]


def offsets_of(run, group, topic, require_stable):
    topics = run.random.choice([None, [{"name": topic, "partition_indexes": [0]}]])
    committed(run, group, topics, since=7, require_stable=require_stable)


def interleaved(run):
    """A producer of each protocol and a plain one share two partitions."""
    partitions, pick = [Partition(run), Partition(run)], run.random.choice
    producers = {Producer(run, joins).init(): run.name() for joins in (False, True)}
    moves = ["write"] * 5 + ["offsets", "commit", "abort"] * 2 + ["plain", "resume", "replace"]
    turns = [(producer, move) for producer in producers for move in moves]
    for producer, move in run.shuffled(*turns):
        partition, group = pick(partitions), producers[producer]
        if move == "write":
            producer.write(partition)
        elif move == "offsets":
            producer.commit(group, partition.name)
        elif move == "plain":
            partition.produce(some_batch(run, ["none"]))
        elif move in ("commit", "abort"):
            producer.end(move == "commit")
        else:
            producer.init(resumes=move == "resume")
        producer.describe()
        pick(partitions).probe()
        offsets_of(run, group, partition.name, pick([False, True]))


def every_version(run):
    partition, group = Partition(run), run.name()
    for joins, turns in ((False, 10), (True, 2)):
        producer = Producer(run, joins).init()
        for turn in range(turns):
            producer.write(partition)
            producer.commit(group, partition.name)
            offsets_of(run, group, partition.name, True)
            former = producer.who()
            producer.end(commit := turn % 2 == 0)
            for again in run.shuffled(commit, not commit):  # As after a lost response.
                producer.end(again, **former)
            offsets_of(run, group, partition.name, True)
        partition.probe()


def strangers(run):
    """Requests with another epoch, producer id or transactional id, while a transaction is open."""
    for joins in (False, True):
        partition, other, group = Partition(run), Partition(run), run.name()
        producer = Producer(run, joins).init().init()
        producer.write(partition)
        producer.commit(group, partition.name)
        for fields in run.shuffled(
            {"producer_epoch": producer.epoch - 1},
            {"producer_epoch": producer.epoch + 1},
            {"producer_id": NO_SUCH_PRODUCER},
            {"transactional_id": run.name() + "unknown"},
            {"transactional_id": ""},
        ):
            producer.add((other.name, [0]), **fields)
            producer.add_group(group, **fields)
            producer.produce(other, **fields)
            producer.stage(group, partition.name, **fields)
            producer.end(True, **fields)
        producer.produce(other, transactional_id=None)
        producer.end(True)
        partition.probe()
        other.probe()


def fencing(run):
    for joins in (False, True):
        partition, group = Partition(run), run.name()
        zombie = Producer(run, joins).init()
        zombie.write(partition)
        zombie.commit(group, partition.name)
        successor = Producer(run, joins, zombie.name).init()
        zombie.produce(partition)
        zombie.commit(group, partition.name)
        for commit in run.shuffled(True, False):
            zombie.end(commit)
        zombie.init(resumes=True)
        former = successor.who()
        for _ in range(2):  # The second is a retry.
            successor.init(resumes=True, **former)
        successor.describe()
        partition.probe()
        offsets_of(run, group, partition.name, True)


def timeouts(run):
    partition, group = Partition(run), run.name()
    producers = [Producer(run, joins).init(transaction_timeout_ms=1) for joins in (False, True) * 2]
    for producer in producers:
        producer.add((partition.name, [0]))
    for producer in producers:
        producer.wait_for("CompleteAbort")
        producer.describe()
        producer.produce(partition)
        producer.commit(group, partition.name)
        producer.end(True)
        if producer in producers[:2]:
            producer.end(False)
        producer.init(resumes=True)
        producer.describe()


def undecided_records(run):
    partition, producer = Partition(run), Producer(run, joins=True).init()
    partition.produce(client_batch([(1, None, b"plain", ())]))
    producer.write(partition)
    for level in (UNCOMMITTED, COMMITTED):
        for timestamp in (1, 2, -2, -3):
            asked = {"timestamp": timestamp}
            list_offsets(run, partition.name, asked, since=7, isolation_level=level)
    trim(run, partition.name, -1)
    list_offsets(run, partition.name, {"timestamp": -1}, since=2, isolation_level=COMMITTED)


def stale_resumption(run):
    zombie = Producer(run, joins=True, name=run.name() + "haunted").init()
    successor = Producer(run, joins=True, name=zombie.name).init()
    successor.write(Partition(run))
    zombie.init(resumes=True)
    successor.describe()


def plain_batch_in_a_transaction(run):
    partition, producer = Partition(run), Producer(run, False, run.name() + "mixing").init()
    producer.write(partition)
    producer.produce(partition, transactional=False)
    producer.end(False)


def odd_requests(run):
    partition, group, producer = Partition(run), run.name(), Producer(run, joins=False)
    for timeout in (-1, 0, 900_001):
        producer.init(transaction_timeout_ms=timeout)
    producer.init(transactional_id="")
    producer.init(resumes=True, producer_id=NO_SUCH_PRODUCER)
    producer.describe()
    producer.init(transaction_timeout_ms=900_000)
    for commit in (True, False):
        producer.end(commit)
    for _ in range(9):  # Nothing was added.
        producer.produce(partition)
    for _ in range(5):
        producer.stage(group, partition.name)
    producer.add((partition.name, [0, 1]), (run.name(), [0]))
    producer.describe()
    for index, metadata in ((0, None), (0, "x" * 4096), (0, "x" * 4097), (1, "")):
        offset = {"partition_index": index, "committed_metadata": metadata}
        producer.commit(group, partition.name, offset)
    producer.commit(group, run.name())
    for member in (
        {"generation_id": 1},
        {"member_id": "x"},
        {"member_id": "x", "generation_id": 1},
    ):
        for name in (group, run.name()):
            producer.commit(name, partition.name, since=3, **member)
    producer.end(True)
    offsets_of(run, group, partition.name, True)
    for _ in range(2):
        version = run.version("FindCoordinator", 1)
        run.ask("FindCoordinator", version, key_type=1, key=group, coordinator_keys=[group])


def listings(run):
    partition, prefix = Partition(run), run.name()
    idle, busy, done = (Producer(run, True, f"{prefix}-{number}").init() for number in range(3))
    busy.write(partition)
    done.write(partition)
    done.end(True)
    for version in run.versions["ListTransactions"]:
        for states in ([], ["Ongoing"], ["Empty", "Dead", "ongoing"], ["nope"]):
            run.ask("ListTransactions", version, state_filters=states, listing=prefix)
    ids = [lambda own: own("producer_id", idle.id), NO_SUCH_PRODUCER]
    run.ask("ListTransactions", producer_id_filters=ids, listing=prefix)
    run.ask(
        "ListTransactions",
        run.version("ListTransactions", 1),
        duration_filter=600_000,
        listing=prefix,
    )
    for pattern in ("", busy.name, busy.name[:-1], f"{run.prefix}.*", "("):
        run.ask("ListTransactions", 2, transactional_id_pattern=pattern, listing=prefix)
    run.ask("DescribeTransactions", transactional_ids=[idle.name, busy.name, run.name(), ""])


def aborts_by_a_tool(run):
    for version in run.versions["WriteTxnMarkers"]:
        partition, producer = Partition(run), Producer(run, False, run.name() + "hanging")
        producer.init().init().write(partition)
        for name, epoch in ((run.name(), 1), (partition.name, 0), (partition.name, 1)):
            marker = producer.who(producer_epoch=epoch, transaction_result=False)
            del marker["transactional_id"]
            marker["topics"] = [{"name": name, "partition_indexes": [0]}]
            run.ask("WriteTxnMarkers", version, markers=[marker])
            partition.probe()
        producer.describe()


def what_is_left(run):
    for suffix in ("marked", "aborted"):
        partition, producer = Partition(run, suffix), Producer(run, joins=True).init()
        producer.produce(partition)
        partition.consume(UNCOMMITTED)
        producer.end(suffix == "marked")
        partition.consume(UNCOMMITTED)
        if suffix == "marked":
            list_offsets(run, partition.name, {"timestamp": -1})
    partition, producer = Partition(run), Producer(run, joins=False).init()
    producer.add((partition.name, [0]))
    producer.end(True)
    partition.probe()


def play(run):
    steps = interleaved, every_version, strangers, fencing, timeouts, odd_requests, listings
    differing = stale_resumption, plain_batch_in_a_transaction, aborts_by_a_tool, what_is_left
    for step in run.shuffled(*steps, undecided_records, *differing):
        step(run)
