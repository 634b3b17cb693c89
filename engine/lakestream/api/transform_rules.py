"""Checks a policy's transform and its EXPRESSION partitions, as far as no schema is needed.

Each problem is a pair: the policy's field, named as in the resources, and the reason.
"""

import re
from collections.abc import Sequence

from lakestream.api import transforms
from lakestream.api.column_rules import METADATA, Problems
from lakestream.api.errors import InvalidArgument
from lakestream.api.expressions import sizes
from lakestream.api.expressions.sizes import Size
from lakestream.api.policy import MaterializationPolicy
from lakestream.api.transforms import HEADERS, KEY, Action, Names, Step, is_within, names_of

MAX_TRANSFORM_ENTRIES = 256  # Of `columns`, and of `drop`.


def problems(policy: MaterializationPolicy) -> Problems:
    for stage in transforms.stages_of(policy.transform):
        for name, entries in (("columns", stage.columns), ("drop", stage.drop)):
            if len(entries or ()) > MAX_TRANSFORM_ENTRIES:
                yield f"transform.{name}", f"it has more than {MAX_TRANSFORM_ENTRIES} entries"
                return
    steps = transforms.steps_of(policy)
    if found := [problem for step in steps for problem in _of_step(step, policy)]:
        yield from found
        return
    yield from _hidden_but_needed(steps, policy)
    for step, size in zip(steps, sizes_after(steps), strict=True):
        if size.excess:
            yield step.expression_at, f"with the columns before it, it could give {size.excess}"
            return


def sizes_after(steps: Sequence[Step]) -> list[Size]:
    """Bounds, for each step, what it and the columns before it may hold for one record."""
    computed: list[tuple[Names, Size]] = []

    def of_record(size: Size) -> Size:
        parts = [Size(size.fixed)]
        for path, factor in size.factors.items():
            names = names_of(path)
            sources = [each for name, each in computed if transforms.overlap(name, names)]
            parts.append(sizes.largest([Size(0, {names: 1}), *sources]) * factor)
        return sizes.total(parts)

    held, found = Size(), []
    for step in steps:
        peak = Size() if step.action is Action.DROP else of_record(step.expression.peak)
        found.append(held + peak)
        if step.computes and not found[-1].excess:
            computed.append((step.names, of_record(step.expression.size)))
            held += computed[-1][1]
    return found


def _of_step(step: Step, policy: MaterializationPolicy) -> Problems:
    if step.action is not Action.FILTER and (reason := _bad_name(step, policy)):
        yield step.name_at, reason
    try:
        reads = step.reads
    except InvalidArgument as error:
        yield step.expression_at, str(error)
        return
    if step.name == KEY and any(names[0] not in transforms.OF_RECORD for names in reads):
        yield step.expression_at, f"{KEY} cannot be computed from fields, which a tombstone lacks"
    if step.action is Action.PARTITION and step.names in reads:
        yield step.name_at, "it would replace the field that it is computed from; name a new column"


def _bad_name(step: Step, policy: MaterializationPolicy) -> str | None:
    allowed = {Action.DROP: (KEY, HEADERS), Action.COMPUTE: (KEY,)}.get(step.action, ())
    if "" in step.names:
        return f"{step.name!r} must be a field's name, or names joined with dots"
    if step.names[0] in (*METADATA, transforms.TOPIC) and step.name not in allowed:
        return (
            f"{step.name} is a metadata column; {KEY} can be computed or dropped, and {HEADERS} "
            "can be dropped whole"
        )
    if step.computes and re.search(r"__[0-9]+(\.|\Z)", step.name):
        return "a name that ends in __ and digits is kept for fields whose names clash"
    if step.action is Action.PARTITION and len(step.names) > 1:
        return "it must name a column, and not a member"
    for hint in policy.columns or ():
        outer = names_of((hint.name,))
        is_text = re.search("json|string", hint.type) and "map" not in hint.type
        if is_text and step.computes and is_within(step.names[:-1], outer):
            return f"it is inside {hint.name!r}, which columns keeps as text; compute that whole"
    return None


def _hidden_but_needed(steps: Sequence[Step], policy: MaterializationPolicy) -> Problems:
    dropped: dict[Names, Step] = {}
    for step in steps:
        for names in step.reads:
            if gone := next((s for n, s in dropped.items() if is_within(names, n)), None):
                yield (
                    step.expression_at,
                    f"it reads {gone.name}, which an inherited transform drops",
                )
        if step.action is Action.DROP:
            dropped[step.names] = step
        else:
            dropped.pop(step.names, None)
    table = policy.table
    needed = {
        **{each.column: "table.sortBy" for each in (table and table.sort_by) or ()},
        **{each.column: "table.partitionBy" for each in (table and table.partition_by) or ()},
        **dict.fromkeys(policy.primary_key or (), "primaryKey"),
    }
    for column, field in needed.items():
        if any(is_within(names_of((column,)), names) for names in dropped):
            yield field, f"it names {column!r}, which the transform drops"
