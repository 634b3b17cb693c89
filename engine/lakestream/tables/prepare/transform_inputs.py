"""Decodes records for a transform, whose expressions see each value in its own record's type."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lakestream.api.transforms import OF_RECORD, is_within, names_of
from lakestream.api.units import MIB
from lakestream.schemas.columns.convert import PAYLOAD
from lakestream.schemas.columns.decoded import BadRecord, Decoded, DecodedRun, Positions
from lakestream.schemas.columns.hints import Hints
from lakestream.schemas.columns.rescued import among
from lakestream.tables.prepare.block import bytes_of
from lakestream.tables.prepare.write_modes import without
from lakestream.tables.toolkit.columns import METADATA_NAMES, kind
from lakestream.tables.toolkit.program import Program
from lakestream.tables.toolkit.settings import EffectivePolicy
from lakestream.tables.transforms import fields, rescued

MAX_COMPUTED_BYTES = 256 * MIB  # That one slice may take at worst, and at which a block ends.
_MAX_REREADS = 8
_NOT_DECODED = (
    "the value has no schema, so the transform cannot find its fields; set the Stream's schema.type"
)

Decode = Callable[[pa.Table, pa.Schema], Awaitable[Decoded]]


def within_bounds(records: pa.Table, program: Program) -> pa.Table:
    """Returns as many of the first records as can be transformed at once."""
    bound = program.bound
    if records.nbytes * bound.growth + len(records) * bound.fixed < MAX_COMPUTED_BYTES:
        return records
    sizes = np.cumsum(bytes_of(records["key"], records["value"], records["headers"]))
    worst = sizes * bound.growth + np.arange(1, len(records) + 1) * bound.fixed
    return records.slice(0, max(int(np.searchsorted(worst, MAX_COMPUTED_BYTES)), 1))


async def decoded(
    records: pa.Table, table: pa.Schema, decode: Decode, policy: EffectivePolicy, hints: Hints
) -> Decoded:
    """Plain JSON in which a field that is read has another type gets runs of its own."""
    program = policy.transform
    own = _pruned(table, program.replaces)
    if program.hides_fields and own.names[:1] == [PAYLOAD] and own[0].type == pa.binary():
        own = own.remove(0)  # The decoder would go on filling it with whole values.
    found = await decode(records, own)
    unread = _pruned(own, lambda name: fields.names_in(name) in program.reads)
    latest, tried = found.runs, positions_in([])
    for _ in range(_MAX_REREADS):
        strays = _strays_in(latest, policy, hints)
        if len(strays) in (0, len(tried)):
            break
        again, tried = await decode(records.take(strays), unread), strays
        latest = [
            replace(r, positions=tried[r.positions], rescued=[each.at(tried) for each in r.rescued])
            for r in again.runs
        ]
        found = replace(found, runs=[*without(found.runs, positions_in(latest)), *latest])
    if not program.hides_fields:
        return found
    opaque = positions_in(run for run in found.runs if _is_opaque(run, program))
    bad = [BadRecord(position, _discreet(reason)) for position, reason in found.bad]
    bad += (BadRecord(position, _NOT_DECODED) for position in opaque.tolist())
    runs = without(found.runs, opaque) if len(opaque) else found.runs
    return Decoded(runs, found.nulls, sorted(bad))


def positions_in(runs: Iterable[DecodedRun]) -> Positions:
    return np.concatenate([np.empty(0, np.int64), *(run.positions for run in runs)])


def _strays_in(runs: list[DecodedRun], policy: EffectivePolicy, hints: Hints) -> Positions:
    found = [each for r in runs if not r.declared for each in among(r.rescued, r.positions)]
    if policy.debezium:
        images = ["after", "before"] if policy.keyless or policy.computes_key else ["after"]
        found = [inner for each in found for name in images if (inner := each.below(name))]
    hinted = [names_of((name,)) for name in hints] if found else []
    reads = (n for n in policy.transform.reads if not any(is_within(n, each) for each in hinted))
    rows = (each.rows for names in reads for each in rescued.touching(found, names))
    return np.unique(np.concatenate([positions_in([]), *rows]))


def _is_opaque(run: DecodedRun, program: Program) -> bool:
    """Whether the run has whole values as bytes, in which the fields to hide would stay."""
    is_raw = not run.declared and run.rows.schema == pa.schema([(PAYLOAD, pa.binary())])
    # The stream's own steps could copy the bytes, and with them what the inherited ones hide.
    inherited = Program(tuple(step for step in program.steps if step.inherited))
    return is_raw and (_needs_fields(inherited) or _needs_fields(program))


def _needs_fields(program: Program) -> bool:
    if program.replaces(PAYLOAD):
        return False
    available = (PAYLOAD, *OF_RECORD)
    return any(
        not step.reads or any(names[0] not in available for names in step.reads)
        for step in program.steps
        if step.name and step.names[0] not in OF_RECORD
    )


def _pruned(schema: pa.Schema, goes: Callable[[str], bool]) -> pa.Schema:
    """Leaves out the columns and struct members for whose dotted names `goes` is true."""

    def kept(members: Iterable[pa.Field], prefix: str) -> list[pa.Field]:
        result = []
        for member in (each for each in members if not goes(prefix + each.name)):
            if kind(member.type) != "struct":
                result.append(member)
            elif inner := kept(member.type, f"{prefix}{member.name}."):
                result.append(member.with_type(pa.struct(inner)))
        return result

    return pa.schema(kept((each for each in schema if each.name not in METADATA_NAMES), ""))


def _discreet(reason: str) -> str:
    """Leaves out what a decoder's reason may have taken from the record: members' names."""
    return re.sub(r"^(field [^.:]*)\..*: ", r"\1: ", reason, flags=re.DOTALL)
