"""Selects the index entries in a range of each of many logs, in one statement."""

import json
from collections.abc import Mapping

import sqlalchemy as sa

from lakestream.api.logs import PACK_SUFFIX
from lakestream.api.units import INT64_MAX
from lakestream.metadata import dialect

# For each log id, (low, high): the entries that end above `low`, and at or below `high`.
Ranges = Mapping[int, tuple[int, int]]

# Rows are found by key and named by their address. A join would let the planner scan the table.
_OF_ONE = """
SELECT {address} FROM log_index
WHERE log_id = {log} AND end_offset > {low} AND end_offset <= {high} {more}
ORDER BY end_offset LIMIT :each
"""
_POSTGRESQL = """
ctid = ANY(ARRAY(
    SELECT found.ctid FROM unnest(
        CAST(:logs AS bigint[]), CAST(:lows AS bigint[]), CAST(:highs AS bigint[])
    ) AS w(log, low, high), LATERAL ({}) AS found
))
"""
_SQLITE = """
rowid IN (
    SELECT found.rowid FROM json_each(:ranges) AS w CROSS JOIN log_index AS found
    WHERE found.rowid IN ({})
)
"""
_NUMBERS = sa.ARRAY(sa.BigInteger)
_NOT_PACKED = f"AND coalesce(object_key, '') NOT LIKE '%{PACK_SUFFIX}'"


def within(
    connection: sa.Connection,
    ranges: Ranges,
    each: int = INT64_MAX,
    *,
    packed: bool = True,
    producer_id: int | None = None,
) -> sa.TextClause:
    """A condition on `log_index`: each range's first `each` entries, with or without packed.

    With `producer_id`, only the entries of that producer's transactions count.
    """
    more = "" if packed else _NOT_PACKED
    if producer_id is not None:
        more += f" AND producer_id = {producer_id:d}"
    if dialect.is_postgresql(connection):
        one = _OF_ONE.format(address="ctid", log="w.log", low="w.low", high="w.high", more=more)
        lows, highs = [low for low, _ in ranges.values()], [high for _, high in ranges.values()]
        values = {"logs": list(ranges), "lows": lows, "highs": highs}
        # To guess a list's type, SQLAlchemy asks its ORM, which a sink may be halfway to importing.
        arrays = (sa.bindparam(name, value, _NUMBERS) for name, value in values.items())
        return sa.text(_POSTGRESQL.format(one)).bindparams(_limit(each), *arrays)
    log, low, high = (f"json_extract(w.value, '$[{place}]')" for place in range(3))
    one = _OF_ONE.format(address="rowid", log=log, low=low, high=high, more=more)
    listed = json.dumps([(log_id, *bounds) for log_id, bounds in ranges.items()])
    return sa.text(_SQLITE.format(one)).bindparams(_limit(each), ranges=listed)


def _limit(each: int) -> sa.BindParameter[int]:
    return sa.bindparam("each", each, sa.BigInteger)
