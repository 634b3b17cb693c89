"""`lakestream validate --sample` shows the rows that some records would give."""

import asyncio
import json
import re
import time
from collections.abc import Iterable, Iterator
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
_PUNCTUATION = re.compile(r"\s*[:,]?\s*")
# It only finds where a value ends. Unlike msgspec's, it takes NaN, as the compactor does.
_scan = json.JSONDecoder(parse_int=str).raw_decode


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


def _values(path: Path) -> list[str]:
    """The file has JSON values one after another, or one array. Other lines are values too."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Failure(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise Failure(f"cannot read {path}: {error}") from None
    values, at = list[str](), 0
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        try:
            end = _scan(text, at)[1]
        except (ValueError, RecursionError) as error:
            if not values and text.startswith("[", at):
                raise Failure(f"{path} is no JSON array: {error}") from None
            end = text.find("\n", at) % (len(text) + 1)
        values.append(text[at:end].strip())
        at = end
    items = _inside(values[0], "[") if len(values) == 1 else None
    return values if items is None else items


def _inside(text: str, opening: str) -> list[str] | None:
    """Returns an array's items, or an object's names and values in turn, as they are written."""
    try:
        if not text.startswith(opening) or _scan(text)[1] < len(text):
            return None
    except (ValueError, RecursionError):
        return None
    parts, at = [], 1
    while (gap := _PUNCTUATION.match(text, at)) and gap.end() < len(text) - 1:
        at = _scan(text, gap.end())[1]
        parts.append(text[gap.end() : at])
    return parts


def _record(text: str, number: int, path: Path) -> tuple[int, Record]:
    now_ms = int(time.time() * 1000)
    if (inside := _inside(text, "{")) is None:
        return 0, Record(None if text == "null" else text.encode(), None, (), now_ms)
    members = [
        (json.loads(n), n, given) for n, given in zip(inside[::2], inside[1::2], strict=True)
    ]
    own = _Parts.__struct_encode_fields__
    try:
        parts = msgspec.json.decode(_object(m for m in members if m[0] in own), type=_Parts)
    except ValueError as error:
        raise Failure(f"{path}, record {number}: {error}") from None
    if not (0 <= parts.partition < 2**31 and abs(parts.timestamp or 0) < 2**63):
        raise Failure(f"{path}, record {number}: __partition or __timestamp is out of range")
    whole = [given.encode() for name, _, given in members if name == "__value"]
    value = whole[-1] if whole else _object(m for m in members if m[0] not in own)
    headers = tuple((name, _bytes(given)) for name, given in parts.headers.items())
    moment = now_ms if parts.timestamp is None else parts.timestamp
    return parts.partition, Record(
        None if value == b"null" else value, _bytes(parts.key), headers, moment
    )


def _object(members: Iterable[tuple[str, str, str]]) -> bytes:
    return ("{" + ",".join(f"{name}:{given}" for _, name, given in members) + "}").encode()


def _bytes(given: Any) -> bytes | None:
    if given is None:
        return None
    return given.encode() if isinstance(given, str) else msgspec.json.encode(given)
