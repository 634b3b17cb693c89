"""Writes the sink-by-field matrix of docs/guides/tables.md, by asking what each sink refuses."""

import re
from pathlib import Path

import msgspec

from lakestream.api import zero_copy
from lakestream.api.capabilities import BUILT_IN, EVOLUTION, TABLE_FIELDS, refused_in_policy
from lakestream.api.policy import (
    Compression,
    MaterializationPolicy,
    TableCatalog,
    Transform,
    WriteMode,
)

PAGE = Path(__file__).parents[3] / "docs/guides/tables.md"
_BETWEEN = re.compile(r"(?<=sink-matrix` -->\n).*(?=<!-- end of matrix)", re.S)

# Fields that the compactor applies itself, with a value for each.
COMMON = {
    "defaultSchemaType": "JSON",
    "columns": [{"name": "id", "type": "long"}],
    "transform": {"filter": "id > 0", "drop": ["note"]},
    "primaryKey": ["id"],
    "baseSchemaVersion": 1,
    "adoptExisting": True,
    "rebuildToken": "1",
    "allowRowLoss": "1",
    "framework.cdc": {"format": "DEBEZIUM", "operationField": "op"},
    "framework.paused": True,
    "framework.startPosition": "LATEST",
    "framework.errorHandling": {"mode": "LOG", "dlqTopic": "failed"},
    "framework.commit": {"interval": "1m", "maxRetries": 1, "retryDelayMs": 1, "batchSize": 1},
}
FIELDS: dict[str, dict[str, object]] = {
    "framework.writeMode": {mode: mode for mode in WriteMode},
    **{field: {"": value} for field, value in COMMON.items()},
    "connectionOverrides": {"": {"user": "x"}},
    "zeroCopy": {"": True},
    **{f"evolution.{switch}": {"": True} for switch in EVOLUTION},
    "table.partitionBy": {t: [{"column": "c", "transform": t}] for t in Transform},
    "table.compression": {codec: codec for codec in Compression},
    **{field: {"": 1} for field in TABLE_FIELDS},
    "table.sortBy": {"": [{"column": "c", "direction": "ASC", "nullsFirst": True}]},
}


def _is_applied(sink: str, field: str, value: object) -> bool:
    for name in reversed(field.split(".")):
        value = {name: value}
    policy = msgspec.convert(value, MaterializationPolicy)
    if zero_copy.refused_in_policy(TableCatalog("any", sink), policy, policy):
        return False
    # What a field needs beside it is the same for every sink, so it is not this sink's refusal.
    return not set(refused_in_policy(sink, policy)) - set(refused_in_policy("OTHER", policy))


def _cell(sink: str, field: str) -> str:
    applied = [name for name, value in FIELDS[field].items() if _is_applied(sink, field, value)]
    if len(applied) == len(FIELDS[field]):
        return "applied"
    return f"only {', '.join(applied)}" if applied else "refused"


def current_page() -> str:
    sinks = [sink for sink in BUILT_IN if sink != "NONE"]
    lines = [["Field", *sinks], ["---"] * (len(sinks) + 1)]
    lines += [[f"`{field}`", *(_cell(sink, field) for sink in sinks)] for field in FIELDS]
    return _BETWEEN.sub("".join(f"| {' | '.join(line)} |\n" for line in lines), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
