"""Committed offsets of groups without members."""

from tests.ecosystem.kafka.differential.compare import Known, known_code, with_request

DIFFERENCES = [
    known_code(
        "Group ids",
        "Offset.*|.*Groups",
        ...,
        "INVALID_GROUP_ID",
        with_request(r"(group_id': |groups.*\[)''"),
    ),
    known_code("Limits", "Offset.*|DeleteGroups", ..., "INVALID_GROUP_ID", with_request("x{1024}")),
    known_code(
        "Limits", "OffsetCommit", "NONE", "OFFSET_METADATA_TOO_LARGE", with_request("é{4096}")
    ),
    Known("Leader epochs", "OffsetFetch", "committed_leader_epoch", 7, -1),
]


def commit(run, group, topic, *partitions, since=0, **fields):
    version = run.version("OffsetCommit", since)
    topics = [{**run.named(topic), "partitions": [*partitions]}]
    run.ask("OffsetCommit", version, group_id=group, topics=topics, **fields)


def committed(run, group, topics=None, since=1, **fields):
    version = run.version("OffsetFetch", max(since, 1 if topics else 2))
    asked = {"group_id": group, "topics": topics and [t | run.named(t["name"]) for t in topics]}
    run.ask("OffsetFetch", version, group_id=group, topics=topics, groups=[asked], **fields)


def forget(run, group, topic, *indexes):
    topics = [{"name": topic, "partitions": [{"partition_index": index} for index in indexes]}]
    run.ask("OffsetDelete", group_id=group, topics=topics)


def changing_offsets(run):
    groups, topics = [run.name(), run.name()], [run.topic(3)[0], run.topic(1)[0], run.name()]
    pick = run.random.choice
    for group in groups:
        commit(run, group, topics[0], {"committed_offset": 1})
    for _ in range(20):
        group, topic, indexes = pick(groups), pick(topics), run.shuffled(-1, 0, 1, 2, 3)[:3]
        partitions = [
            {
                "partition_index": index,
                "committed_offset": pick([-1, 0, 7, 2**62]),
                "committed_leader_epoch": pick([-1, 0]),
                "committed_metadata": pick([None, "", "é", "x" * 4096, "x" * 4097]),
            }
            for index in indexes
        ]
        commit(run, group, topic, *partitions)
        if run.random.random() < 0.3:
            forget(run, group, pick(topics), *indexes)
        asked = [{"name": name, "partition_indexes": [0, 1, 3]} for name in topics]
        committed(run, pick(groups), pick([None, asked]))
    run.ask("DeleteTopics", 5, topic_names=topics[:1])
    for group in groups:
        asked = [{"name": topics[0], "partition_indexes": [0, 1, 2]}]

        def forgotten(wire, group=group, asked=asked):
            (topic,) = wire.call("OffsetFetch", 7, group_id=group, topics=asked).topics
            return {(each.committed_offset, each.metadata) for each in topic.partitions} == {
                (-1, "")
            }

        run.wait_for(forgotten)  # Kafka's coordinator takes a moment longer than its broker.
        committed(run, group)


def odd_requests(run):
    topic, _ = run.topic()
    asked = [{"name": topic, "partition_indexes": [0]}]
    for group in run.shuffled(run.name(), "", f"{run.name()} é/", run.name() + "x" * 1024):
        forget(run, group, topic, 0)
        committed(run, group, asked, since=2)
        commit(run, group, topic, {}, generation_id_or_member_epoch=1, member_id="x")
        commit(run, group, topic, {}, generation_id_or_member_epoch=1, member_id="x", since=9)
        commit(run, group, topic, {"committed_offset": 2})
        committed(run, group, asked, since=2)
        run.ask("DeleteGroups", groups_names=[group])
    group = run.name()
    commit(run, group, topic, {"committed_offset": 1}, {"committed_offset": 2})
    commit(run, group, topic, {}, generation_id_or_member_epoch=1, member_id="x")
    committed(run, group, asked)
    commit(run, group, topic, {"committed_leader_epoch": 7}, since=6)
    committed(run, group, asked, since=5)
    commit(run, group, topic, {"committed_metadata": "é" * 4096})


def play(run):
    for step in run.shuffled(changing_offsets, odd_requests):
        step(run)
