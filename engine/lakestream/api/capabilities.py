"""What each sink can do, and which fields of a policy it refuses. This module is public.

A field is applied or refused: one that a sink cannot honour, or that would have no effect beside
the policy's other fields, is named. Fields are named as in the resources.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from lakestream.api import column_rules, transform_rules, units
from lakestream.api import policy as policies
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import CatalogType, Compression, StartPosition, Transform, WriteMode
from lakestream.api.streams import DEFAULT_SCHEMA_TYPES
from lakestream.api.values import Value

# Whether each schema evolution switch is on when the policy leaves it unset and the sink can do it.
EVOLUTION = {
    "addColumn": True,
    "addNullableColumn": True,
    "widenType": True,
    "nullabilityRelax": True,
    "dropColumn": False,
    "narrowType": False,
    "renameColumn": False,
    "reorderColumns": False,
    "nullabilityTighten": False,
    "rescue": True,
}
ROW_RETENTION = "table.retention.rowRetentionMs"
SNAPSHOT_RETENTION = "table.retention.snapshotRetentionMs"
MAX_SNAPSHOTS = "table.retention.maxSnapshots"
FILE_SIZE = "table.targetFileSizeBytes"
SORT_BY = "table.sortBy"
TABLE_FIELDS = (SORT_BY, FILE_SIZE, SNAPSHOT_RETENTION, MAX_SNAPSHOTS, ROW_RETENTION)


class Capabilities(Value, frozen=True):
    """What a sink can do. The defaults describe one that only appends."""

    write_modes: frozenset[WriteMode] = frozenset({WriteMode.APPEND})
    evolution: frozenset[str] = frozenset()  # Of EVOLUTION.
    transforms: frozenset[Transform] = frozenset()
    compressions: frozenset[Compression] = frozenset()
    table_fields: frozenset[str] = frozenset()  # Of TABLE_FIELDS.
    sorts_keyed_freely: bool = True  # A keyed table may be sorted by columns outside its key.
    atomic: bool = True  # Rows and offsets are stored in one commit.
    rewrites: bool = False  # Its tables have `scan` and `rewrite`.
    truncates: bool = False  # Its tables honour `Change.truncate`.
    connection_keys: frozenset[str] | None = None  # None: any.
    required_keys: frozenset[str] = frozenset()
    properties: bool = True  # It sets the TableCatalog's properties on tables.

    def __post_init__(self) -> None:
        if "addNullableColumn" in self.evolution:  # That is all that `__rescued` needs.
            msgspec.structs.force_setattr(self, "evolution", self.evolution | {"rescue"})
        if Transform.IDENTITY in self.transforms:  # The compactor computes the column.
            transforms = self.transforms | {Transform.EXPRESSION}
            msgspec.structs.force_setattr(self, "transforms", transforms)


class Refusal(NamedTuple):
    """A field that cannot be applied, and why."""

    field: str
    reason: str

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


_Partitions = tuple[policies.PartitionField, ...]
_DEFAULT_EVOLUTION = frozenset(switch for switch, on in EVOLUTION.items() if on)
_TRANSFORMS = frozenset(Transform)
_DELTA = Capabilities(
    write_modes=frozenset(WriteMode),
    evolution=_DEFAULT_EVOLUTION,
    transforms=frozenset({Transform.IDENTITY}),
    compressions=frozenset(Compression),
    table_fields=frozenset(TABLE_FIELDS) - {MAX_SNAPSHOTS, SORT_BY},
    rewrites=True,
    truncates=True,
)
_DELTA_LOCATION = frozenset({"warehouse", "s3.endpoint", "s3.region"})
_S3_KEYS = frozenset({"s3.access-key-id", "s3.secret-access-key", "s3.session-token"})

BUILT_IN: dict[str, Capabilities] = {
    CatalogType.ICEBERG: Capabilities(
        write_modes=frozenset(WriteMode),
        evolution=_DEFAULT_EVOLUTION | {"dropColumn", "renameColumn", "reorderColumns"},
        transforms=_TRANSFORMS,
        compressions=frozenset(Compression),
        table_fields=frozenset(TABLE_FIELDS),
        rewrites=True,
        truncates=True,
    ),
    CatalogType.DELTA: msgspec.structs.replace(_DELTA, connection_keys=_DELTA_LOCATION | _S3_KEYS),
    CatalogType.DELTA_UC: msgspec.structs.replace(
        _DELTA,
        connection_keys=_DELTA_LOCATION | {"uri", "catalog", "token"},
        required_keys=frozenset({"uri", "catalog"}),
    ),
    CatalogType.CLICKHOUSE: Capabilities(
        write_modes=frozenset(WriteMode),
        evolution=_DEFAULT_EVOLUTION | {"dropColumn", "renameColumn"},
        transforms=_TRANSFORMS,
        compressions=frozenset({Compression.ZSTD, Compression.LZ4, Compression.UNCOMPRESSED}),
        table_fields=frozenset({SORT_BY, ROW_RETENTION}),
        sorts_keyed_freely=False,
        atomic=False,
        rewrites=True,
        truncates=True,
        connection_keys=frozenset({"dsn", "user", "password"}),
        required_keys=frozenset({"dsn"}),
    ),
    CatalogType.NONE: Capabilities(
        write_modes=frozenset(), connection_keys=frozenset(), properties=False
    ),
}

_LOADS_CODE = re.compile(r"(.*[.\-_])?impl", re.IGNORECASE)
_SECRET_KEY = re.compile(
    r"(.*[.\-_])?(password|token|credential|secret|authorization|sas[\-_]key"
    r"|(secret[\-_]access|account|access|api|private)[\-_]key|connection[\-_]string)",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/@:]*:([^/]+)@|[?&]password=([^&]+)")
# The fields that a policy may have even where it makes no table.
_ROUTING = {"catalogRef", "enabled", "tableNaming", "tableIdentifier", "topics"}
_MINIMUMS = {
    "baseSchemaVersion": 1,
    "framework.startOffset": 0,
    "framework.commit.maxRetries": 0,
    "framework.commit.retryDelayMs": 0,
    "framework.commit.batchSize": 1,
    FILE_SIZE: 1,
    SNAPSHOT_RETENTION: 0,
    MAX_SNAPSHOTS: 1,
    ROW_RETENTION: 1,
}


def secrets_in(key: str, value: str) -> list[str]:
    """Returns the secret parts of a connection value: all of it, a URL's password, or none."""
    if _SECRET_KEY.fullmatch(key):
        return [value] if value else []
    return [found[1] or found[2] for found in _URL_PASSWORD.finditer(value)]


def refused_in_catalog(
    catalog: policies.TableCatalog, able: Capabilities | None = None
) -> list[Refusal]:
    """Lists what is wrong with a table catalog.

    `able` is for a third party's sink. Without it, only what holds for any sink is checked.
    """
    able = able or BUILT_IN.get(catalog.type)
    secret_keys = dict.fromkeys(catalog.secret_keys, "")
    found = list(_refused_keys("connection", catalog.connection, catalog.type, able))
    found += _refused_keys("connectionFrom", secret_keys, catalog.type, able)
    given = {*catalog.connection, *catalog.secret_keys}
    for key in sorted(able.required_keys - given) if able else ():
        found.append(Refusal(f"connection.{key}", f"{catalog.type} needs it"))
    for key in catalog.properties:
        if able and not able.properties:
            found.append(Refusal(f"properties.{key}", f"{catalog.type} has no table properties"))
        elif _LOADS_CODE.fullmatch(key):
            found.append(Refusal(f"properties.{key}", "it would load code into the compactor"))
        elif key.startswith("lakestream."):
            found.append(Refusal(f"properties.{key}", "the prefix lakestream. is reserved"))
    return found


def refused_in_policy(
    catalog_type: str,
    policy: policies.MaterializationPolicy,
    own: policies.MaterializationPolicy | None = None,
    able: Capabilities | None = None,
) -> list[Refusal]:
    """Lists what is wrong with an effective policy, of which `own` is the stream's part.

    A stream cannot unset what it inherits, so a baseline's field is let through when it is the
    stream's own choice that leaves it without use.
    """
    able = able or BUILT_IN.get(catalog_type)
    fields, chosen = fields_of(policy), fields_of(own or policies.MaterializationPolicy())
    if catalog_type == CatalogType.NONE:
        named = chosen if "catalogRef" in chosen else fields
        return [Refusal(f, "NONE makes no table") for f in named if f not in _ROUTING]
    partitions = (policy.table and policy.table.partition_by) or ()
    overrides = policy.connection_overrides or {}
    return [
        *_refused_keys("connectionOverrides", overrides, catalog_type, able),
        *_unused(fields, chosen),
        *_incomplete(fields),
        *_bad_partitions(partitions),
        *map(Refusal._make, column_rules.bad_hints(policy.columns or ())),
        *map(Refusal._make, column_rules.unsuited_partitions(policy)),
        *map(Refusal._make, transform_rules.problems(policy)),
        *(_unsupported(able, catalog_type, fields, partitions) if able else ()),
    ]


def timestamp_ms(text: str) -> int:
    """Reads an RFC 3339 time as milliseconds, or raises ValueError."""
    moment = datetime.fromisoformat(text.upper())
    if moment.tzinfo is None:
        raise ValueError("no time zone")
    return round(moment.timestamp() * 1000)


def fields_of(value: Value, prefix: str = "") -> dict[str, Any]:
    """Returns the fields that are set, by their dotted names."""
    found: dict[str, Any] = {}
    for attribute in value.__struct_fields__:
        name = prefix + re.sub("_(.)", lambda letter: letter[1].upper(), attribute)
        inner = getattr(value, attribute)
        if isinstance(inner, Value) and name not in _ROUTING:
            found |= fields_of(inner, f"{name}.")
        elif inner is not None and inner != {}:
            found[name] = inner
    return found


def _refused_keys(
    field: str, values: Mapping[str, str], sink: str, able: Capabilities | None
) -> Iterator[Refusal]:
    known = able.connection_keys if able else None
    for key, value in values.items():
        name = f"{field}.{key}"
        if _LOADS_CODE.fullmatch(key):
            yield Refusal(name, "it would load code into the compactor")
        elif known is not None and key not in known:
            yield Refusal(name, f"{sink} takes {', '.join(sorted(known)) or 'no connection'}")
        elif secrets_in(key, value):
            yield Refusal(name, "it holds a secret; give it in the TableCatalog's connectionFrom")


def _unused(fields: Mapping[str, Any], chosen: Mapping[str, Any]) -> Iterator[Refusal]:
    needs = (  # Fields of `framework`, each with the switch and the value that put it to use.
        ("cdc.format", "writeMode", WriteMode.CDC),
        ("cdc.operationField", "writeMode", WriteMode.CDC),
        ("startOffset", "startPosition", StartPosition.OFFSET),
        ("startTimestamp", "startPosition", StartPosition.TIMESTAMP),
        ("errorHandling.dlqTopic", "errorHandling.mode", policies.ErrorMode.LOG),
    )
    for name, switch_name, wanted in needs:
        field, switch = f"framework.{name}", f"framework.{switch_name}"
        overridden = switch in chosen and field not in chosen
        if field in fields and fields.get(switch) != wanted and not overridden:
            yield Refusal(field, f"it is used only when {switch} is {wanted}")


def _incomplete(fields: Mapping[str, Any]) -> Iterator[Refusal]:
    mode, key = fields.get("framework.writeMode"), fields.get("primaryKey", ())
    flat = mode == WriteMode.CDC and fields.get("framework.cdc.format") == policies.CdcFormat.FLAT
    if (mode == WriteMode.UPSERT or flat) and not key:
        needing = "FLAT" if flat else mode
        yield Refusal("primaryKey", f"{needing} needs one: name fields of the value, or __key")
    if len(set(key)) < len(key):
        yield Refusal("primaryKey", "it names a column twice")
    if any(name != "__key" and name.partition(".")[0] in column_rules.METADATA for name in key):
        yield Refusal("primaryKey", "it may name only fields of the value, or __key")
    if fields.get("defaultSchemaType") not in (None, *DEFAULT_SCHEMA_TYPES):
        reason = f"it must be a type that needs no definition: {', '.join(DEFAULT_SCHEMA_TYPES)}"
        yield Refusal("defaultSchemaType", reason)
    start = fields.get("framework.startPosition")
    if start == StartPosition.OFFSET and "framework.startOffset" not in fields:
        yield Refusal("framework.startOffset", "startPosition OFFSET needs it")
    if start == StartPosition.TIMESTAMP:
        try:
            timestamp_ms(fields.get("framework.startTimestamp", ""))
        except ValueError:
            reason = "startPosition TIMESTAMP needs a time such as 2026-01-01T00:00:00Z"
            yield Refusal("framework.startTimestamp", reason)
    if not _is_interval(fields.get("framework.commit.interval", "1s")):
        reason = "it must be a duration such as 30s or 10m, more than zero and at most 365d"
        yield Refusal("framework.commit.interval", reason)
    for field, least in _MINIMUMS.items():
        if fields.get(field, least) < least:
            yield Refusal(field, f"it must be at least {least}")


def _is_interval(text: str) -> bool:
    try:
        return 0 < units.milliseconds(text) <= units.milliseconds("365d")
    except InvalidArgument:
        return False


def _bad_partitions(partitions: _Partitions) -> Iterator[Refusal]:
    for index, part in enumerate(partitions):
        field = f"table.partitionBy[{index}]"
        if part in partitions[:index]:
            yield Refusal(field, "it repeats an earlier entry")
        if part.transform in (Transform.BUCKET, Transform.TRUNCATE):
            if not re.fullmatch("[1-9][0-9]{0,8}", part.parameter or ""):
                reason = f"{part.transform} needs a whole number from 1 to 999999999"
                yield Refusal(f"{field}.parameter", reason)
        elif part.parameter is not None and part.transform != Transform.EXPRESSION:
            yield Refusal(f"{field}.parameter", f"{part.transform} takes none")


def _unsupported(
    able: Capabilities, sink: str, fields: Mapping[str, Any], partitions: _Partitions
) -> Iterator[Refusal]:
    choices: list[tuple[str, str | None, frozenset[str]]] = [
        ("framework.writeMode", fields.get("framework.writeMode"), able.write_modes),
        ("table.compression", fields.get("table.compression"), able.compressions),
    ]
    for index, part in enumerate(partitions):
        choices.append((f"table.partitionBy[{index}].transform", part.transform, able.transforms))
    for field, value, known in choices:
        if value is not None and value not in known:
            others = f"; it has {', '.join(sorted(known))}" if known else ""
            yield Refusal(field, f"{sink} has no {value}{others}")
    for switch in EVOLUTION:
        if fields.get(f"evolution.{switch}") and switch not in able.evolution:
            yield Refusal(f"evolution.{switch}", f"{sink} cannot make that change to a table")
    for field in TABLE_FIELDS:
        if fields.get(field, ()) != () and field not in able.table_fields:
            yield Refusal(field, f"{sink} has no such setting")
    keyed = fields.get("framework.writeMode", WriteMode.APPEND) != WriteMode.APPEND
    key = fields.get("primaryKey", ())
    outside = any(order.column not in key for order in fields.get(SORT_BY, ()))
    if keyed and key and outside and not able.sorts_keyed_freely:
        yield Refusal(SORT_BY, f"{sink} sorts a keyed table only by columns of its primaryKey")
