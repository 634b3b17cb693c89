"""Gives a whole number of plain JSON one text, whether or not other records had fractions.

Its column is one of doubles or decimals once any record has a fraction there. The number's text,
and so its hash, would then depend on its neighbours.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.expressions.parsing import Expression
from lakestream.tables.toolkit.cast import Mask, mask_of
from lakestream.tables.transforms import evaluation
from lakestream.tables.transforms.evaluation import Mistyped, Result

_MOST_INPUTS = 4  # Each doubles the queries.


def evaluate(
    expression: Expression, inputs: Sequence[pa.Array], count: int, inferred: Sequence[int]
) -> Result:
    """`inferred` numbers the inputs whose types neither a schema nor a hint gave."""
    result = evaluation.evaluate(expression, inputs, count)
    if result.values.type not in (pa.string(), pa.binary()):
        return result
    masks = {n: whole for n in inferred if (whole := _whole(inputs[n])).any()}
    wholes = list(masks.items())[:_MOST_INPUTS]
    kinds = sum((whole << bit for bit, (_, whole) in enumerate(wholes)), np.zeros(count, np.int64))
    values, failures = result
    for kind in np.unique(kinds[kinds > 0]):
        chosen = kinds == kind
        given = [each.filter(chosen) for each in inputs]
        for n in (n for bit, (n, _) in enumerate(wholes) if kind >> bit & 1):
            given[n] = given[n].cast(pa.int64())
        try:
            again = evaluation.evaluate(expression, given, int(chosen.sum()))
        except Mistyped:
            continue
        if again.values.type == values.type:
            values = pc.replace_with_mask(values, chosen, again.values)
            failures = [(mask & ~chosen, cause) for mask, cause in failures]
            for mask, cause in again.failures:
                failures.append((np.isin(np.arange(count), np.flatnonzero(chosen)[mask]), cause))
    return Result(values, failures)


def _whole(values: pa.Array) -> Mask:
    if not (pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
        return np.zeros(len(values), bool)
    limit = 2.0**63 if pa.types.is_decimal(values.type) else 2.0**53 + 2
    small = pc.less(pc.abs(values.cast(pa.float64(), safe=False)), limit)
    return mask_of(pc.and_(small, pc.equal(pc.trunc(values), values)))
