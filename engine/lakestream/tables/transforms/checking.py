"""Checks a transform's names and types against a declared schema, before there is a record."""

import numpy as np
import pyarrow as pa

from lakestream.api import transforms
from lakestream.api.policy import MaterializationPolicy
from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.schemas.columns.hints import hints_of
from lakestream.tables.toolkit.columns import METADATA
from lakestream.tables.toolkit.program import Program
from lakestream.tables.transforms.transformer import Transformer


def problems(policy: MaterializationPolicy, row: pa.Schema) -> list[tuple[str, str]]:
    """Returns each field of the policy that does not suit rows of this schema, with the reason."""
    of_records = {field.name: pa.array([], field.type) for field in METADATA}
    of_records[transforms.TOPIC] = pa.array([], pa.string())
    transformer = Transformer(of_records, hints_of(policy.columns or ()))
    run = DecodedRun(np.empty(0, np.int64), row.empty_table(), declared=True)
    return transformer.apply(Program(transforms.steps_of(policy)), run).problems
