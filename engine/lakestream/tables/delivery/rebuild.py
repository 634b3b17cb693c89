"""Decides whether a stream's table is created, adopted, resumed, rebuilt or refused. No I/O.

A delivery attempt first brings the saved progress up to the current policy, with `carry_over`. It
then loads the table and its dead-letter table, and asks `decide` about each.

Invariants:
- A table is written only under this stream's claim, and emptied only if it bore that claim before
  the rebuild was asked for.
- A rebuild that would lose rows is refused, unless `allowRowLoss` names its token.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from lakestream.api.catalog import Catalog
from lakestream.api.logs import Bounds
from lakestream.api.policy import StartPosition, WriteMode, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.api.tables import target_of
from lakestream.tables.sink import Offsets
from lakestream.tables.state import Progress, Redrive
from lakestream.tables.toolkit.claim import Claim
from lakestream.tables.toolkit.columns import KEY
from lakestream.tables.toolkit.settings import EffectivePolicy, key_column

_NAMED_PARTITIONS = 5
_REFILL = "set a new rebuildToken to fill it again"
_EVERYTHING = {0: 0}  # A `Progress.hold` that keeps all: partitions not named are held from 0 too.


class Action(Enum):
    """What to do with a table. After ADOPT or INHERIT, `decide` is asked about the new claim."""

    CREATE = auto()  # It is missing, or was emptied for a rebuild. The first rows give its columns.
    ADOPT = auto()  # Put this stream's claim on another writer's table, and keep the rows.
    INHERIT = auto()  # Write the policy's rebuild token into the claim, and keep the rows.
    RESUME = auto()  # Go on from the offsets that it holds.
    REBUILD = auto()  # Empty it, and fill it again from the log.
    REFUSE = auto()  # Leave it as it is, and suspend the stream.


class Decision(NamedTuple):
    """The answer of `decide`."""

    action: Action
    reason: str = ""  # For REFUSE: the status message, with the remedy.
    tentative: bool = False  # Ask again: with `Facts.offsets` for RESUME, `Facts.log` for REBUILD.


class LogFacts(NamedTuple):
    """What the stream's partitions still hold."""

    bounds: Mapping[int, Bounds]
    removed: Mapping[int, int]  # For each of `offsets_to_count`: how many records from it are gone.


class Facts(NamedTuple):
    """What was found out about a table. The last two cost I/O, and are None until asked for."""

    name: str  # As messages call it.
    exists: bool
    in_use: bool = False  # Its claim is that of another stream, which still writes it.
    offsets: Offsets | None = None  # Those that it has committed.
    log: LogFacts | None = None


def carry_over(saved: Progress | None, table: Resolution, level: int, edited: bool) -> Progress:
    """Returns what still holds of the saved progress under the policy as it is now.

    `level` is the `token_level`, and `edited` says that the settings changed since the save.
    """
    target = target_of(table)
    token = table.policy.rebuild_token or ""
    fresh = Progress(table.full_name, target, token, level, version=saved.version if saved else 0)
    if saved is None:
        return fresh
    fresh = replace(fresh, redrive=Redrive(saved.redrive.status))  # It is not asked for again.
    if edited:
        saved = replace(saved, recent=())  # The edit may be what a warning asked for.
    if saved.retention is None and saved.generation and not edited:
        # The release recorded no retention, but it last wrote the table under this very policy.
        saved = replace(saved, retention=retention_of(table.policy))
    if saved.superseded and token != saved.rebuild_token and saved.target == target:
        # The token that asked for a rebuild is gone before the table was emptied.
        saved = replace(saved.superseded, version=saved.version)
    if not token and not saved.generation:
        saved = replace(saved, rebuild_token="")  # No table has taken it.
    new_token = token not in ("", saved.rebuild_token)
    if saved.target != target:
        # Under the same name it may be the same table, which may hold part of the pending block.
        same_name = saved.table.endswith(f".{table.table.namespace}.{table.table.name}")
        if not same_name or new_token:
            return replace(fresh, hold=_EVERYTHING)
        hold = saved.offsets or saved.hold or saved.origin
        return replace(fresh, pending=saved.pending, hold=hold)
    if edited:
        saved = replace(saved, refused_retypes={})
    if not new_token:
        return replace(saved, token_level=level)
    if level < saved.token_level and saved.generation:
        # Nobody set this token: it applies because the one that overrode it was removed.
        return replace(saved, rebuild_token=token, token_level=level, inheriting=True)
    return replace(fresh, superseded=saved, retention=saved.retention)


def token_level(catalog: Catalog, stream: Stream) -> int:
    """Whose rebuild token applies: 0 the cluster's, 1 the namespace's, 2 the stream's own."""
    if stream.policy and stream.policy.rebuild_token is not None:
        return 2
    namespace = catalog.namespaces.get(stream.namespace)
    return int(namespace is not None and namespace.materialization is not None)


def decide(
    saved: Progress, claim: Claim | None, policy: EffectivePolicy, wanted: Claim, facts: Facts
) -> Decision:
    """Decides about a table that bears `claim`. `wanted` is what a new table's would be."""
    name = facts.name
    # A new token clears the saved generation (see `carry_over`), which no dead-letter table has.
    seen_before = bool(saved.generation) and not wanted.dead_letters
    if not facts.exists:
        return _refuse(f"{name} was dropped; {_REFILL}") if seen_before else Decision(Action.CREATE)
    if claim is None or claim.owner != wanted.owner:
        return _decide_adoption(claim, policy, wanted, facts, seen_before)
    if saved.inheriting and claim.rebuild_token != wanted.rebuild_token:
        return Decision(Action.INHERIT)
    if wanted.rebuild_token not in ("", claim.rebuild_token, *claim.former_tokens):
        if not seen_before:
            return _decide_rebuild(saved, claim, policy, wanted, facts)
        # This token's rebuild is done, so the table went back, or another has replaced it.
        return _refuse(
            f"{name} was rolled back or rebuilt elsewhere, and has another rebuildToken "
            f"({claim.rebuild_token!r}); set that one to go on with it, or {_REFILL}"
        )
    if claim.provisional:
        return Decision(Action.CREATE)
    if claim.zero_copy != wanted.zero_copy:
        kind = "the stream's own files" if claim.zero_copy else "a copy of the records"
        return _refuse(
            f"zeroCopy: {name} is {kind}, and stays as it is; set zeroCopy back, choose another "
            f"tableIdentifier, or {_REFILL}"
        )
    if claim.write_mode != wanted.write_mode:
        return _refuse(f"framework.writeMode: {name} was written as {claim.write_mode}; {_REFILL}")
    key = tuple(name if name in claim.key else key_column(name) for name in wanted.key)
    if key and claim.key and claim.key != key:
        return _refuse(f"primaryKey: {name} is keyed by {list(claim.key)}; {_REFILL}")
    if facts.offsets is not None and claim.generation == saved.generation:
        for partition, offset in saved.offsets.items():
            if (committed := facts.offsets.get(partition, 0)) < offset:
                return _refuse(
                    f"{name} was rolled back: partition {partition} went from offset "
                    f"{offset} to {committed}; {_REFILL}"
                )
    return Decision(Action.RESUME, tentative=facts.offsets is None)


def guards_dead_letters(saved: Progress) -> bool:
    """Whether a rebuild that finds no table to empty must not lose the dead letters either.

    Not if there was a table: a user who asks to fill a dropped one has given up what it had.
    """
    return not (saved.superseded and saved.superseded.generation)


def offsets_to_count(saved: Progress, claim: Claim, bounds: Mapping[int, Bounds]) -> Offsets:
    """By partition, where to count records from, to see whether key compaction removed any."""
    # A table keyed by the record key has only each key's last record, which key compaction keeps.
    if (claim.write_mode, claim.key) == (WriteMode.UPSERT, (KEY,)):
        return {}
    ranges = {p: _ranges(saved, claim, p, log) for p, log in bounds.items()}
    return {p: in_table.start for p, (in_table, lost) in ranges.items() if in_table and not lost}


def _refuse(reason: str) -> Decision:
    return Decision(Action.REFUSE, reason)


def _decide_adoption(
    claim: Claim | None, policy: EffectivePolicy, wanted: Claim, facts: Facts, seen_before: bool
) -> Decision:
    if claim is None:
        whose = "was not made by this cluster"
    elif claim.cluster != wanted.cluster:
        whose = "belongs to another cluster"
    else:
        what = "holds the dead letters of" if claim.dead_letters else "belongs to"
        whose = f"{what} the stream {claim.namespace}/{claim.topic}"
        if facts.in_use:
            return _refuse(f"{facts.name} {whose}; give this stream another tableIdentifier")
    if seen_before:
        # Taking it back would have two writers take turns for ever.
        return _refuse(f"{facts.name} was replaced, and now {whose}; choose another table")
    if wanted.zero_copy or (claim and claim.zero_copy):
        return _refuse(
            f"zeroCopy: {facts.name} exists and {whose}, and a stream's own files share a table "
            "with no others; choose another tableIdentifier"
        )
    if not policy.adopt:
        return _refuse(f"{facts.name} exists and {whose}; set adoptExisting to write into it")
    return Decision(Action.ADOPT)


def _decide_rebuild(
    saved: Progress, claim: Claim, policy: EffectivePolicy, wanted: Claim, facts: Facts
) -> Decision:
    if policy.allow_row_loss == wanted.rebuild_token or claim.provisional:
        return Decision(Action.REBUILD)
    if facts.log is None:
        return Decision(Action.REBUILD, tentative=True)
    if policy.adopt if claim.adopted is None else claim.adopted:  # The release did not record it.
        cause = "it was adopted, and the log never had the rows of its other writers"
    elif claim.stream_id != wanted.stream_id:
        cause = f"it has rows of an earlier topic {wanted.topic}, which was deleted"
    elif not (cause := _lost_offsets(saved, claim, facts.log)):
        return Decision(Action.REBUILD)
    return _refuse(
        f"rebuildToken: the rebuild would lose rows of {facts.name}, since {cause}; go "
        f"back to the last token to keep them, or set allowRowLoss: {wanted.rebuild_token!r}"
    )


def _lost_offsets(saved: Progress, claim: Claim, facts: LogFacts) -> str:
    """Describes the offsets that the table holds and its rebuild would not; "" for none."""
    gaps = []
    for partition, log in facts.bounds.items():
        in_table, lost = _ranges(saved, claim, partition, log)
        if lost:
            gaps.append(f"offsets {lost[0]} to {lost[-1]} of partition {partition}")
        elif count := facts.removed.get(partition):
            first, last = in_table[0], in_table[-1]
            gaps.append(f"{count} of offsets {first} to {last} of partition {partition}")
    if not gaps:
        return ""
    if (more := len(gaps) - _NAMED_PARTITIONS) > 0:
        gaps[_NAMED_PARTITIONS:] = [f"offsets of {more} more partitions"]
    if any(_unasked_start(saved, p) > log.start for p, log in facts.bounds.items()):
        return f"startPosition {saved.start_rule.split()[0]} passes over {', '.join(gaps)}"
    return f"the log no longer has {', '.join(gaps)}"


def _ranges(saved: Progress, claim: Claim, partition: int, log: Bounds) -> tuple[range, range]:
    """The offsets that the table may hold, and those of them before its rebuild would start."""
    former = saved.superseded or Progress("", "")
    first, end = 0, log.end
    if claim.dead_letters or former.generation == claim.generation:
        first = former.first.get(partition, 0)
        end = (former.offsets or former.origin).get(partition, 0)
    restart = max(log.start, _unasked_start(saved, partition))
    return range(first, end), range(first, min(restart, end))


def _unasked_start(saved: Progress, partition: int) -> int:
    """Where the rebuild starts, if its start position may skip rows by accident; else 0.

    A start position that comes with the token is meant to skip them. An older one may not be.
    """
    former, rule = saved.superseded or Progress("", ""), saved.start_rule
    predates_token = rule == (former.declared_rule or former.start_rule)
    starts_elsewhere = rule != former.start_rule or rule.startswith(StartPosition.LATEST)
    return saved.origin.get(partition, 0) if predates_token and starts_elsewhere else 0
