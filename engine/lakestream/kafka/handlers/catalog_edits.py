"""Applies the changes that one request makes to topics: in one transaction, but each on its own."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from lakestream.api import zero_copy
from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError, OlderProcesses, StoreUnavailable
from lakestream.api.streams import Stream
from lakestream.api.tables import tables_of
from lakestream.api.topics import InvalidTopicConfig, TopicSettings, checked_config
from lakestream.api.units import MIB
from lakestream.auth.acl import BoundAccess
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.topic_view import TopicView
from lakestream.kafka.wire.codec import Response
from lakestream.kafka.wire.errors import Code, KafkaError, NamedTwice, failure, refusal

MAX_CHANGES = 10_000
# Every process keeps all topics in memory. Past this size only the operator may add to them.
MAX_TOPICS_BYTES = 48 * MIB

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_LAGS = "min.compaction.lag.ms", "max.compaction.lag.ms"
_SUCCESS = {"error_message": None}


class TopicEditor:
    """Makes one caller's changes to a draft of the catalog, within `MAX_TOPICS_BYTES`."""

    def __init__(self, draft: Draft, access: BoundAccess) -> None:
        self.draft, self.view = draft, TopicView(draft, access)
        self._bytes = sum(_cost(name, each.config) for name, each in draft.topics.items())

    def create_topic(self, name: str, partitions: int, config: Mapping[str, str]) -> Stream:
        added = 0 if name in self.draft.topics else _cost(name, config)
        self._check_size(added)
        _check_lags(config)
        stream = self.draft.create_topic(self.view.access.namespace, name, partitions, config)
        self._bytes += added
        return stream

    def configure(self, stream: Stream, config: Mapping[str, str]) -> None:
        added = _cost("", config) - _cost("", stream.config)
        self._check_size(added)
        if any(config.get(name) != stream.config.get(name) for name in _LAGS):
            _check_lags(config)
        tables = (table.resolution for table in tables_of(self.draft, stream))
        zero_copy.check_config(stream.config, config, tables)
        self.draft.update_stream(stream, config=config)
        self._bytes += added

    def _check_size(self, added: int) -> None:
        if added > 0 and self._bytes + added > MAX_TOPICS_BYTES:
            message = f"the cluster's topics and their configs fill {MAX_TOPICS_BYTES // MIB} MiB"
            raise KafkaError(Code.POLICY_VIOLATION, f"{message}, the limit; delete some")


def _check_lags(config: Mapping[str, str]) -> None:
    lags = TopicSettings.of(checked_config({n: config[n] for n in _LAGS if n in config}))
    if lags.min_compaction_lag_ms > lags.max_compaction_lag_ms:
        raise InvalidTopicConfig(" is above ".join(_LAGS))


def _cost(name: str, config: Mapping[str, str]) -> int:
    """Estimates the bytes that a topic takes in memory, apart from its partitions."""
    return 1000 + 4 * len(name) + sum(160 + len(value) for value in config.values())


async def edit_each(
    context: Context,
    items: Sequence[Item],
    keys: Sequence[Key],
    change: Callable[[TopicEditor, Item], Response],
    validate_only: bool = False,
    outage: Code | None = Code.NOT_CONTROLLER,
) -> dict[Key, Response]:
    """Runs `change` for each item, and returns each one's response fields by its key.

    Access is checked in the transaction. With no `outage` code, an outage closes the connection.
    """
    if len(items) > MAX_CHANGES:
        excess = KafkaError(Code.INVALID_REQUEST, f"a request makes at most {MAX_CHANGES} changes")
        return dict.fromkeys(keys, failure(excess))
    access, catalog, mentions = context.access, context.broker.catalog, Counter(keys)
    outcomes: dict[Key, Response] = {}

    def apply(draft: Draft) -> None:
        editor = TopicEditor(draft, access)
        for key, item in zip(keys, items, strict=True):
            try:
                if mentions[key] > 1:
                    raise NamedTwice
                outcomes[key] = {**_SUCCESS, **change(editor, item)}
            except LakestreamError as error:
                outcomes[key] = failure(error)

    try:
        if validate_only:
            await catalog.refresh()
            apply(Draft(catalog.current, max(catalog.current.by_log, default=0) + 1))
        else:
            await catalog.edit(apply)
    except OlderProcesses as error:
        return dict.fromkeys(keys, refusal(str(error)))
    except StoreUnavailable as error:
        if outage is None:
            raise
        return dict.fromkeys(keys, failure(error, outage))
    return outcomes
