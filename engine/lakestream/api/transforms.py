"""Turns the transforms of a stream's policies into the steps that each record goes through.

Invariant: an inherited transform runs whole before the stream's own, which so cannot read what
that one hides. Names match whatever their case, as in SQL.
"""

import functools
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from lakestream.api.expressions.parsing import HEADER, Expression, parse
from lakestream.api.expressions.sizes import FieldPath
from lakestream.api.policy import MaterializationPolicy, RecordTransform, Transform

KEY, HEADERS, TOPIC = "__key", "__headers", "__topic"
# What an expression can read beside the record's fields.
OF_RECORD = (KEY, HEADERS, TOPIC, "__partition", "__offset", "__timestamp")

Names = tuple[str, ...]  # Those that lead to a field, in folded case.


class Action(Enum):
    """What a step does."""

    FILTER = auto()
    COMPUTE = auto()
    PARTITION = auto()  # It computes the column of an EXPRESSION partition.
    DROP = auto()


class Step(NamedTuple):
    """One entry of a transform."""

    action: Action
    at: str  # The policy's field, named as in the resources.
    name: str = ""  # The column or member that it computes or drops.
    text: str = ""
    inherited: bool = False

    @property
    def names(self) -> Names:
        return names_of(tuple(self.name.split(".")))

    @property
    def computes(self) -> bool:
        return self.action in (Action.COMPUTE, Action.PARTITION)

    @property
    def expression(self) -> Expression:
        return parse(self.text)

    @property
    def reads(self) -> list[Names]:
        return [] if self.action is Action.DROP else list(map(names_of, self.expression.inputs))

    @property
    def expression_at(self) -> str:
        suffixes = {Action.COMPUTE: ".expression", Action.PARTITION: ".parameter"}
        return self.at + suffixes.get(self.action, "")

    @property
    def name_at(self) -> str:
        suffixes = {Action.COMPUTE: ".name", Action.PARTITION: ".column"}
        return self.at + suffixes.get(self.action, "")


@functools.lru_cache(maxsize=8192)
def names_of(path: FieldPath) -> Names:
    """Leaves out a path's indexes, and splits at dots, as `drop` spells a field."""
    if path[:1] == (HEADER,):
        return (HEADERS,)
    texts = (step.casefold() for step in path if isinstance(step, str))
    return tuple(name for text in texts for name in text.split("."))


def is_within(inner: Names, outer: Names) -> bool:
    return inner[: len(outer)] == outer


def overlap(one: Names, other: Names) -> bool:
    return is_within(one, other) or is_within(other, one)


def stages_of(transform: RecordTransform | None) -> list[RecordTransform]:
    """Returns the transforms that an effective one is made of, in the order in which they run."""
    if transform is None:
        return []
    return [*stages_of(transform.inherited), replace(transform, inherited=None)]


def chained(*transforms: RecordTransform | None) -> RecordTransform | None:
    """Returns the transform that runs these one after another."""
    result = None
    for stage in (stage for each in transforms for stage in stages_of(each)):
        result = replace(stage, inherited=result)
    return result


def does_anything(transform: RecordTransform | None) -> bool:
    return any(each.filter or each.columns or each.drop for each in stages_of(transform))


def steps_of(policy: MaterializationPolicy) -> tuple[Step, ...]:
    """Lists an effective policy's steps. Partitions are computed just before the last drops."""
    *earlier, last = stages_of(policy.transform) or [RecordTransform()]
    steps: list[Step] = []
    for stage in (*earlier, last):
        inherited = stage is not last
        at = "inherited transform" if inherited else "transform"
        # A policy that repeats its baseline's mask does not mask twice.
        done = {(step.name, step.text) for step in steps}
        if stage.filter is not None and ("", stage.filter) not in done:
            steps.append(Step(Action.FILTER, f"{at}.filter", "", stage.filter, inherited))
        for index, column in enumerate(stage.columns or ()):
            if (entry := (column.name, column.expression)) not in done:
                steps.append(Step(Action.COMPUTE, f"{at}.columns[{index}]", *entry, inherited))
        steps += () if inherited else _partitions(policy)
        for index, name in enumerate(stage.drop or ()):
            steps.append(Step(Action.DROP, f"{at}.drop[{index}]", name, "", inherited))
    return tuple(steps)


def _partitions(policy: MaterializationPolicy) -> Iterator[Step]:
    for index, part in enumerate((policy.table and policy.table.partition_by) or ()):
        if part.transform == Transform.EXPRESSION:
            at = f"table.partitionBy[{index}]"
            yield Step(Action.PARTITION, at, part.column, part.parameter or "")
