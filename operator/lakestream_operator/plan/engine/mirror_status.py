"""Turns what the engine reports of a mirror into a condition, and a status of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from lakestream.api.mirrors import (
    NO_MIRROR_PROCESS,
    Mirror,
    MirrorStatus,
    TopicState,
    TopicStatus,
    matches,
)
from lakestream_operator.plan.conditions import Condition, Reason
from lakestream_operator.resources.mirror import MAX_LISTED_TOPICS

_NAMED_TOPICS = 3  # In the message of a condition, for each cause.
_MAX_MESSAGE_LENGTH = 400
_FAILING = (TopicState.CONFLICT, TopicState.FAILED)
_UNSEEN = "the mirror has yet to take up the promotion"


def mirror_condition(mirror: Mirror, status: MirrorStatus | None) -> Condition:
    """It is Ready only once every topic in `promote` takes writes, so one can wait for that."""
    status = status or MirrorStatus(message=NO_MIRROR_PROCESS)
    topics = _with_promotions(mirror, status.topics)
    if not status.running:
        condition = Condition(Reason.MIRROR_NOT_RUNNING, status.message)
    elif not status.reachable:
        condition = Condition(Reason.SOURCE_UNREACHABLE, status.message)
    elif causes := list(_causes(mirror, status, topics)):
        reason = causes[0][0]
        warns = any(each is not Reason.PROMOTING for each, _ in causes)
        condition = Condition(reason, ". ".join(said for _, said in causes), warns=warns)
    elif not topics:
        message = "No topic of the source matches spec.topics, or the login may describe none"
        condition = Condition(Reason.MIRRORING, message, warns=True)
    elif all(topic.state == TopicState.PROMOTED for topic in topics):
        message = "Every topic takes writes here. Delete the mirror once the source is retired"
        condition = Condition(Reason.PROMOTED, message)
    else:
        condition = Condition(Reason.MIRRORING, "The source's topics are being copied")
    return replace(condition, details=_details(status, topics))


def _with_promotions(mirror: Mirror, reported: Sequence[TopicStatus]) -> list[TopicStatus]:
    """The report may be from before the edit of `promote`, and must not pass for its outcome."""
    named = {pattern for pattern in mirror.promote if "*" not in pattern}
    patterns = tuple(pattern for pattern in mirror.promote if "*" in pattern)
    return [
        msgspec.structs.replace(topic, state=TopicState.PROMOTING.value, message=_UNSEEN)
        if topic.state in (TopicState.PENDING, TopicState.MIRRORING)
        and (topic.name in named or matches(patterns, topic.name))
        else topic
        for topic in reported
    ]


def _unmatched(mirror: Mirror, topics: Sequence[TopicStatus]) -> str | None:
    """The first entry of `promote` that stands for no topic, and so has cut nothing over."""
    names = {topic.name for topic in topics}
    for pattern in mirror.promote:
        if pattern not in names and not any(matches((pattern,), name) for name in names):
            return pattern
    return None


def _causes(
    mirror: Mirror, status: MirrorStatus, topics: Sequence[TopicStatus]
) -> Iterator[tuple[Reason, str]]:
    """All that is amiss, the most pressing first."""

    def about(reason: Reason, say: Callable[[TopicStatus], str]) -> Iterator[tuple[Reason, str]]:
        said = [f"Topic {t.name}: {text[:_MAX_MESSAGE_LENGTH]}" for t in topics if (text := say(t))]
        yield from ((reason, each) for each in said[:_NAMED_TOPICS])
        if len(said) > _NAMED_TOPICS:
            yield reason, f"`lakestream status` lists {len(said) - _NAMED_TOPICS:,} more"

    def in_state(state: TopicState) -> Callable[[TopicStatus], str]:
        return lambda topic: (topic.message or state) if topic.state == state else ""

    yield from about(Reason.TOPIC_CONFLICT, in_state(TopicState.CONFLICT))
    yield from about(Reason.MIRROR_FAILING, in_state(TopicState.FAILED))
    for what, message in (("Groups", status.groups_message), ("Schemas", status.schemas_message)):
        if message:
            yield Reason.MIRROR_FAILING, f"{what}: {message[:_MAX_MESSAGE_LENGTH]}"
    yield from about(Reason.PROMOTING, in_state(TopicState.PROMOTING))
    if pattern := _unmatched(mirror, topics):
        seen = "that the mirror has found; check its spelling, and what the login may describe"
        yield Reason.PROMOTING, f"spec.promote: {pattern} matches no topic {seen}"
    grew = "the source has gained {:,} offsets since the promotion, which are not copied"
    yield from about(Reason.SOURCE_GREW, lambda t: _if_any(grew, t.grown_after_promotion))
    missed = "the source deleted {:,} offsets before they were copied"
    yield from about(Reason.RECORDS_MISSED, lambda topic: _if_any(missed, topic.missed))


def _if_any(text: str, count: int) -> str:
    return text.format(count) if count else ""


def _urgency(topic: TopicStatus) -> tuple[bool, bool, bool, bool, int, str]:
    # Only the plain topics go by lag, so that the others keep their places from write to write.
    is_plain = topic.state == TopicState.MIRRORING and not (topic.message or topic.missed)
    return (
        topic.state not in _FAILING and not topic.grown_after_promotion,
        topic.state != TopicState.PROMOTING,
        not topic.missed,
        topic.state == TopicState.PROMOTED,
        -topic.lag if is_plain else -(2**63),
        topic.name,
    )


def _details(status: MirrorStatus, topics: Sequence[TopicStatus]) -> dict[str, Any]:
    def count(*states: TopicState) -> int:
        return sum(topic.state in states for topic in topics)

    def row(topic: TopicStatus) -> dict[str, Any]:
        rare = {
            "missed": topic.missed,
            "grownAfterPromotion": topic.grown_after_promotion,
            "message": topic.message[:_MAX_MESSAGE_LENGTH],
        }
        usual = {"name": topic.name, "state": str(topic.state), "lag": topic.lag}
        return usual | {"lagSeconds": topic.lag_seconds} | {k: v for k, v in rare.items() if v}

    if not status.source_cluster_id and not status.topics:
        return {}  # Nothing is known yet, and a lag of 0 would say that all is copied.
    return {
        "sourceClusterId": status.source_cluster_id,
        "topicCounts": {
            "total": len(topics),
            "promoting": count(TopicState.PROMOTING),
            "promoted": count(TopicState.PROMOTED),
            "failing": count(*_FAILING),
        },
        "lag": sum(topic.lag for topic in topics),
        "lagSeconds": max((topic.lag_seconds for topic in topics), default=0),
        "groups": status.groups,
        "schemas": status.schemas,
        "topics": list(map(row, sorted(topics, key=_urgency)[:MAX_LISTED_TOPICS])),
    }
