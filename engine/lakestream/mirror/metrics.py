"""The metrics of mirrors. The gauges come only from the process that leads the mirror."""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge

from lakestream.api.mirrors import MirrorStatus

RECORDS = Counter("lakestream_mirror_copied_records_total", "Records copied.", ["mirror"])
BYTES = Counter("lakestream_mirror_copied_bytes_total", "Bytes of batches copied.", ["mirror"])

_OF_TOPIC = ["mirror", "topic"]
_UP = Gauge("lakestream_mirror_source_up", "1 while the source answers the mirror.", ["mirror"])
_LAG = Gauge("lakestream_mirror_lag_offsets", "Offsets that the copy lacks.", _OF_TOPIC)
_AGE = Gauge("lakestream_mirror_lag_seconds", "How long the copy has lacked an offset.", _OF_TOPIC)
_STATE = Gauge("lakestream_mirror_topic_state", "1 for the topic's state.", [*_OF_TOPIC, "state"])
_MISSED = Gauge("lakestream_mirror_missed_offsets", "Offsets that expired uncopied.", _OF_TOPIC)
_GROWN = Gauge(
    "lakestream_mirror_grown_after_promotion_offsets",
    "Offsets that the source has gained since the topic was promoted.",
    _OF_TOPIC,
)
_PROBLEMS = Gauge(
    "lakestream_mirror_problems", "1 while groups or schemas have a problem.", ["mirror", "kind"]
)

_Series = tuple[Gauge, tuple[str, ...]]


class StatusGauges:
    """Shows one mirror's status, and removes the series that it no longer has."""

    def __init__(self, mirror: str) -> None:
        self._mirror = mirror
        self._shown: dict[_Series, int] = {}

    def show(self, status: MirrorStatus | None) -> None:
        new = dict(_series(status)) if status else {}
        for gauge, labels in self._shown.keys() - new.keys():
            gauge.remove(self._mirror, *labels)
        for (gauge, labels), value in new.items() - self._shown.items():
            gauge.labels(self._mirror, *labels).set(value)
        self._shown = new


def _series(status: MirrorStatus) -> Iterator[tuple[_Series, int]]:
    yield (_UP, ()), status.reachable
    yield (_PROBLEMS, ("groups",)), bool(status.groups_message)
    yield (_PROBLEMS, ("schemas",)), bool(status.schemas_message)
    for topic in status.topics:
        yield (_STATE, (topic.name, str(topic.state))), 1
        yield (_LAG, (topic.name,)), topic.lag
        yield (_AGE, (topic.name,)), topic.lag_seconds
        yield (_MISSED, (topic.name,)), topic.missed
        yield (_GROWN, (topic.name,)), topic.grown_after_promotion
