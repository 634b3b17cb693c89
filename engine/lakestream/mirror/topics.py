"""Decides what a source's topic becomes here: its configs, its partitions, or a conflict."""

from typing import NamedTuple

from msgspec.structs import replace

from lakestream.api import topics
from lakestream.api.catalog import Draft
from lakestream.api.mirrors import Mirror
from lakestream.api.streams import Origin, Stream
from lakestream.mirror.partition import AFRESH
from lakestream.mirror.source.cluster import SourceConfig, SourceTopic

_MAX_BYTES = "max.message.bytes"
_ONLY_OURS = topics.PROFILE  # A source that describes this config is a Lakestream cluster.


class Translated(NamedTuple):
    """A source's configs as they are stored here, and the names of those that have no place."""

    config: dict[str, str]
    dropped: tuple[str, ...]
    is_lakestream: bool


def translate(source: SourceConfig) -> Translated:
    """Takes the source's defaults too where ours differ, or retention would change by the move."""
    config, dropped = {}, []
    for name, value in sorted(source.values.items()):
        known = topics.CONFIGS.get(name)
        stored = known and known.rule.stored(value.strip())
        if name == _MAX_BYTES and stored is None:
            config[name] = str(topics.MAX_BATCH_BYTES)
            dropped.append(f"{name} above {topics.MAX_BATCH_BYTES}")
        elif known is None or stored is None:
            if name in source.own or (known and not known.inert):
                dropped.append(name)
        elif name in source.own or not (known.inert or stored == known.default):
            config[name] = stored
    return Translated(config, tuple(dropped), _ONLY_OURS in source.values)


def mismatch(stream: Stream, cluster_id: str, topic: SourceTopic) -> str:
    """Says why the source's topic is not the one that the stream was copied from, if it is not."""
    assert stream.origin
    if stream.origin.cluster_id != cluster_id:
        return f"it was copied from cluster {stream.origin.cluster_id}, not from this one; {AFRESH}"
    if topic.problem:
        return topic.problem
    has_other_id = topic.id and stream.origin.topic_id not in ("", topic.id)
    if has_other_id or len(topic.leaders) < len(stream.log_ids):
        return f"the source's topic was deleted and recreated; {AFRESH}"
    return ""


def conflict(
    mirror: Mirror, stream: Stream, cluster_id: str, topic: SourceTopic, has_records: bool
) -> str:
    """Says why the mirror may not take over a local topic that it is not filling, if it may not."""
    origin = stream.origin
    if origin and origin.copying:
        return f"mirror {origin.mirror} copies a topic of this name"
    if has_records or (origin and origin.promoted):
        return "a local topic of this name has records of its own; delete it, or exclude it"
    if stream.namespace != mirror.namespace:
        return "a local topic of this name belongs to another namespace"
    if len(stream.log_ids) > len(topic.leaders):
        counts = f"{len(stream.log_ids)} partitions, and the source's {len(topic.leaders)}"
        return f"the local topic of this name has {counts}; delete it, or exclude it"
    if origin and any(origin.ends) and mismatch(stream, cluster_id, topic):
        return f"the local topic of this name is the copy of another topic; {AFRESH}"
    return ""


def follow(
    draft: Draft, mirror: Mirror, cluster_id: str, name: str, topic: SourceTopic, config: Translated
) -> None:
    """Creates the topic, takes it over, or brings it up to date. Local configs stay as they are."""
    draft.from_mirror = True
    origin = Origin(
        mirror.name, cluster_id, topic.id, config=config.config, ages_by_append=config.is_lakestream
    )
    stream, count = draft.topics.get(name), len(topic.leaders)
    if stream is None:
        draft.create_topic(mirror.namespace, name, count, config.config, origin=origin)
        return
    copied = stream.origin.config if stream.origin else {}
    declared = stream.owner.config_keys if stream.owner else ()
    local = {k: v for k, v in stream.config.items() if k in declared or v != copied.get(k)}
    if stream.origin and stream.is_mirroring and not topic.id:
        origin = replace(origin, topic_id=stream.origin.topic_id)
    draft.update_stream(stream, partitions=count, config=config.config | local, origin=origin)
