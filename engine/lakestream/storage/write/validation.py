"""Checks batches against the record format and their topic's rules, for every writer.

A Kafka producer, the library and the dead-letter topic all come through `validate`, and its result
is the only thing that `WalWriter` takes. Every byte is checked, inner records included, so nothing
that was acknowledged can stall a compactor. A topic that names a codec has its batches converted to
it here.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from lakestream.api.errors import BadRecords, BadTimestamps, BatchTooLarge, InvalidRecord
from lakestream.api.records import Batch
from lakestream.api.topics import TopicSettings
from lakestream.api.transactions import Caller
from lakestream.api.units import INT64_MAX
from lakestream.api.values import Bytes
from lakestream.records import batches, header
from lakestream.records.columns import Columns, decode_chunks
from lakestream.records.compression import compress


class ValidBatches(NamedTuple):
    """Batches that passed `validate`. Leave `data` unchanged until the append is answered."""

    data: Bytes
    batches: Sequence[Batch]
    settings: TopicSettings
    transaction: Caller | None = None  # A transactional batch is refused without it.


def validate(data: Bytes, settings: TopicSettings, waive_rules: bool = False) -> ValidBatches:
    """Raises an `InvalidBatch` with the cause, unless the topic takes every record."""
    if waive_rules:  # Those on size, keys and timestamps. The format is still checked.
        checked = batches.validate(data, max_batch_bytes=len(data))
        return _in_topic_codec(ValidBatches(data, checked, settings), INT64_MAX)
    limit = settings.max_batch_bytes
    check = partial(
        batches.validate,
        data,
        max_batch_bytes=limit,
        max_decompressed_bytes=settings.max_decompressed_bytes,
    )
    try:
        checked = check(require_keys=settings.compact)
    except InvalidRecord as error:
        if not settings.compact:
            raise
        check()  # Raises unless only keys are missing.
        has_key = (has for present, *_ in (c.keys for c in _columns(data)) for has in present)
        raise BadRecords(str(error), (n for n, has in enumerate(has_key) if not has)) from None
    _check_timestamps(data, checked, settings)
    return _in_topic_codec(ValidBatches(data, checked, settings), limit)


def _in_topic_codec(valid: ValidBatches, limit: int) -> ValidBatches:
    """As in Kafka, a batch that has the codec stays as it is, and any other must fit again."""
    codec, level = valid.settings.codec, valid.settings.compression_level
    if codec is None:
        return valid
    found = list(header.split_batches(valid.data))
    if all(raw.header.attributes & header.CODEC == codec for raw in found):
        return valid
    parts: list[Bytes] = []
    described, position = [], 0
    for raw, batch in zip(found, valid.batches, strict=True):
        part: Bytes = raw.data
        if raw.header.attributes & header.CODEC != codec:
            body = compress(codec, raw.records(), level)
            if (size := header.SIZE + len(body)) > limit:
                raise BatchTooLarge(
                    f"the batch has {size} bytes in the topic's compression.type; "
                    f"the limit is {limit}"
                )
            part = header.with_body(raw.header, codec, body)
        parts.append(part)
        described.append(batch._replace(position=position, size=len(part)))
        position += len(part)
    return ValidBatches(b"".join(parts), described, valid.settings)


def _check_timestamps(data: Bytes, checked: Sequence[Batch], settings: TopicSettings) -> None:
    past, future = settings.max_past_ms, settings.max_future_ms
    if settings.log_append_time or past == future == INT64_MAX:
        return
    now = time.time_ns() // 1_000_000
    # A limit that reaches back before 1970 refuses nothing, and -1 means "no timestamp".
    if past >= now and all(batch.max_timestamp <= now + future for batch in checked):
        return
    stamps = (at for run in _columns(data) for at in memoryview(run.timestamps).cast("q"))
    outside = (n for n, at in enumerate(stamps) if 0 <= at < now - past or at > now + future)
    message = "a timestamp lies outside the topic's message.timestamp.*.max.ms"
    if (error := BadTimestamps(message, outside)).indexes:
        raise error


def _columns(data: Bytes) -> Iterator[Columns]:
    return (columns for _, columns in decode_chunks(data, len(data)))
