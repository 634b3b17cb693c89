"""`lakestream validate --sample` shows the rows that some records would give."""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from lakestream.api.records import Record
from lakestream.api.tables import chosen_among
from lakestream.cli.failure import Failure
from lakestream.tables.sample import Effect, effects_of
from lakestream.tables.sink import TableUnusable
from lakestream_operator.manifests.documents import MAX_FILE_BYTES
from lakestream_operator.plan.declared_types import declared_row
from lakestream_operator.plan.dry_run import DryRun
from lakestream_operator.plan.engine.policies import reads_envelopes

_SPACE = re.compile(r"\s*")
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Parts(msgspec.Struct):
    """What a sample says of a record beside its value."""

    key: Any = msgspec.field(default=None, name="__key")
    headers: dict[str, Any] = msgspec.field(default={}, name="__headers")
    timestamp: int | None = msgspec.field(default=None, name="__timestamp")
    partition: int = msgspec.field(default=0, name="__partition")


def effects_in(path: Path, outcome: DryRun, name: str | None, table_name: str) -> list[Effect]:
    """`name` chooses the Stream, where several have a table, and `table_name` one of its tables."""
    names = {f"{k.namespace}/{k.name}": found for k, found in outcome.declared.items() if found}
    chosen = [each for full, each in names.items() if name in (None, full, full.partition("/")[2])]
    if len(chosen) != 1:
        known = ", ".join(sorted(names)) or "there is none"
        raise Failure(f"--sample needs one Stream that has a table; choose with --stream: {known}")
    table = chosen_among(chosen[0], table_name)
    stream, policy = table.stream, table.resolution.policy
    row = declared_row(stream.schema, reads_envelopes(policy)) if stream.schema.definition else None
    records = [_record(text, number, path) for number, text in enumerate(_values(path), 1)]
    if not records:
        raise Failure(f"{path} has no records")
    try:
        return asyncio.run(effects_of(records, stream, policy, row))
    except TableUnusable as error:
        raise Failure(f"the table would be suspended: {error}") from None


def lines_of(effect: Effect) -> Iterator[str]:
    if effect.bad:
        yield f"bad record: {effect.bad}"
    if effect.filtered:
        yield "filtered"
    if effect.deletes:
        yield f"deletes {json.dumps(effect.deletes, ensure_ascii=False)}"
    if effect.row:
        yield json.dumps(effect.row, ensure_ascii=False)
    if not any(effect):
        yield "changes nothing"


def _values(path: Path) -> list[bytes]:
    """The file has JSON values one after another, or one array. Other lines are values too."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Failure(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise Failure(f"cannot read {path}: {error}") from None
    values, at, decoder = [], 0, json.JSONDecoder()
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        try:
            end = decoder.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            end = text.find("\n", at) % (len(text) + 1)
        values.append(text[at:end].strip().encode())
        at = end
    try:
        (only,) = values
        return list(map(bytes, msgspec.json.decode(only, type=list[msgspec.Raw])))
    except (ValueError, RecursionError):
        return values


def _record(text: bytes, number: int, path: Path) -> tuple[int, Record]:
    now_ms = int(time.time() * 1000)
    try:
        members = _members(text)
    except (ValueError, RecursionError):
        return 0, Record(None if text == b"null" else text, None, (), now_ms)
    try:
        parts = msgspec.json.decode(text, type=_Parts)
    except ValueError as error:
        raise Failure(f"{path}, record {number}: {error}") from None
    if not (0 <= parts.partition < 2**31 and abs(parts.timestamp or 0) < 2**63):
        raise Failure(f"{path}, record {number}: __partition or __timestamp is out of range")
    fields = {n: raw for n, raw in members.items() if n not in _Parts.__struct_encode_fields__}
    value = bytes(fields["__value"]) if "__value" in fields else msgspec.json.encode(fields)
    headers = tuple((name, _bytes(given)) for name, given in parts.headers.items())
    moment = now_ms if parts.timestamp is None else parts.timestamp
    return parts.partition, Record(
        None if value == b"null" else value, _bytes(parts.key), headers, moment
    )


def _bytes(given: Any) -> bytes | None:
    if given is None:
        return None
    return given.encode() if isinstance(given, str) else msgspec.json.encode(given)
