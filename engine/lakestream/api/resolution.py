"""Works out which table a stream becomes, and under which effective policy.

A stream's own policy is merged over its baseline: the namespace's policy or, where that has none,
the cluster's default.
"""

import fnmatch
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from lakestream.api import kept_transforms
from lakestream.api import policy as policies
from lakestream.api.column_rules import enclosing
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import MaterializationPolicy, TableCatalog, TableIdentifier
from lakestream.api.streams import Stream, StreamSchema
from lakestream.api.values import Value

_V = TypeVar("_V", bound=Value)
_Hints = tuple[policies.ColumnHint, ...]
_VARIABLE = re.compile(r"\$\{([^}]+)}")
_PROPERTY = "stream.property."
MAX_TEMPLATE_LENGTH = 1024

# These merge field by field, and `columns` by name. Any other value that the stream sets replaces
# the baseline's whole.
_MERGED = (
    policies.Framework,
    policies.Cdc,
    policies.Commit,
    policies.Evolution,
    policies.TableLayout,
    policies.TableRetention,
)


class Resolution(Value, frozen=True):
    """A stream's table, with its table catalog and its effective policy."""

    catalog: TableCatalog
    policy: MaterializationPolicy  # Its `table_identifier` is the name as resolved.
    table: TableIdentifier  # The table that is written: a derived name is made portable.

    @property
    def connection(self) -> dict[str, str]:
        return self.catalog.connection | (self.policy.connection_overrides or {})

    @property
    def place(self) -> str:
        """The table catalog, table namespace and connection, which decide who can read it."""
        overrides = sorted((self.policy.connection_overrides or {}).items())
        namespace = f"{self.catalog.name}.{self.table.namespace}"
        return f"{namespace} {overrides}" if overrides else namespace

    @property
    def full_name(self) -> str:
        return f"{self.catalog.name}.{self.table.namespace}.{self.table.name}"


def resolve(
    stream: Stream,
    baseline: MaterializationPolicy | None,
    table_catalogs: Mapping[str, TableCatalog],
) -> Resolution | None:
    """Returns the stream's table, or None if it has none or the table catalog is missing."""
    if stream.policy is None and not _takes_baseline(baseline, stream):
        return None
    own, base = stream.policy or MaterializationPolicy(), baseline or MaterializationPolicy()
    base = replace(base, table_identifier=None, connection_overrides={})
    policy = replace(
        _merge(base, replace(own, table_naming=None, topics=None)),
        transform=kept_transforms.effective(stream, baseline),
        columns=_merged_hints(base.columns, own.columns),
        default_schema_type=None if _declares_schema(stream) else base.default_schema_type,
    )
    table_catalog = table_catalogs.get(policy.catalog_ref or "")
    if own.enabled is False or table_catalog is None:
        return None
    if baseline == policies.WAITING and table_catalog.type != policies.CatalogType.NONE:
        # Its transform is yet to come, so a stream's own choice of a table catalog waits too.
        policy = replace(policy, catalog_ref=policies.WAITING.catalog_ref)
        if (table_catalog := table_catalogs.get(policy.catalog_ref or "")) is None:
            return None
    if policy.table_identifier:
        return Resolution(table_catalog, policy, policy.table_identifier)
    derived = TableIdentifier(stream.namespace, stream.logical_name)
    if naming := policy.table_naming:
        namespace = naming.table_namespace_prefix or stream.namespace
        derived = TableIdentifier(namespace, expand(naming.table_name_template, stream))
    table = TableIdentifier(portable(derived.namespace), portable(derived.name))
    found = Resolution(table_catalog, replace(policy, table_identifier=derived), table)
    confined = stream.confinement if stream.policy is None else None
    return None if confined and confined.place != found.place else found


def excludes(baseline: MaterializationPolicy | None, stream: Stream) -> bool:
    """Says whether the baseline's `topics.exclude` names the stream."""
    patterns = baseline.topics.exclude if baseline and baseline.topics else None
    return _matches(patterns or (), stream)


def asked_for(baseline: MaterializationPolicy | None, stream: Stream) -> bool:
    """Says whether a resource names this very stream. An internal topic needs that for a table."""
    patterns = baseline.topics.include if baseline and baseline.topics else None
    # A pattern that ends in `*` also matches topics yet to come, and so does not count.
    names = tuple(pattern for pattern in patterns or () if not pattern.endswith("*"))
    return bool(stream.policy or (stream.owner and stream.owner.name) or _matches(names, stream))


def may_write(table_catalog: TableCatalog, namespace: str, table_namespace: str) -> bool:
    """Says whether a namespace's streams may have tables in that table namespace."""
    if table_catalog.access is None:
        return True
    allowed = table_catalog.access.get(namespace, (portable(namespace),))
    return "*" in allowed or table_namespace in allowed


def portable(name: str) -> str:
    """Returns the name in the letters that every table catalog accepts."""
    return re.sub(r"[^a-z0-9_]", "_", name.lower())


def expand(template: str, stream: Stream) -> str:
    """Fills in the variables of a `tableNameTemplate`, or raises `InvalidArgument`."""
    if len(template) > MAX_TEMPLATE_LENGTH:
        raise InvalidArgument(f"tableNameTemplate is longer than {MAX_TEMPLATE_LENGTH} characters")
    known = {
        "stream.namespace": stream.namespace,
        "stream.name": stream.name,
        "stream.logicalName": stream.logical_name,
    }

    def value(match: re.Match[str]) -> str:
        if match[1] in known:
            return known[match[1]]
        if not match[1].startswith(_PROPERTY):
            raise InvalidArgument(
                f"tableNameTemplate has the unknown variable {match[0]}; "
                f"use {', '.join(known)} or {_PROPERTY}<key>"
            )
        key = match[1].removeprefix(_PROPERTY)
        if not stream.properties.get(key, "").strip():
            raise InvalidArgument(f"tableNameTemplate needs the missing stream property {key!r}")
        return stream.properties[key]

    name = _VARIABLE.sub(value, template)
    if not name.strip():
        raise InvalidArgument("tableNameTemplate gives a blank table name")
    return name


def _takes_baseline(baseline: MaterializationPolicy | None, stream: Stream) -> bool:
    if baseline is None or excludes(baseline, stream):
        return False
    if stream.confinement and not stream.confinement.place:
        return False
    if stream.internal_to and not asked_for(baseline, stream):
        return False
    included = baseline.topics.include if baseline.topics else None
    return included is None or _matches(included, stream)


def _declares_schema(stream: Stream) -> bool:
    return stream.schema != StreamSchema() or bool(stream.owner and "schema" in stream.owner.fields)


def _merged_hints(base: _Hints | None, own: _Hints | None) -> _Hints | None:
    """The stream's hints, then the baseline's for fields that are neither in nor around those."""
    if not base or not own:
        return own or base
    names = {hint.name for hint in own}
    taken = names.union(*map(enclosing, names))
    return own + tuple(
        hint for hint in base if hint.name not in taken and names.isdisjoint(enclosing(hint.name))
    )


def _matches(patterns: tuple[str, ...], stream: Stream) -> bool:
    return bool(patterns and _compiled(patterns).match(stream.topic or stream.logical_name))


@functools.lru_cache(maxsize=1024)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    only_stars = (re.sub(r"[\[?]", r"[\g<0>]", pattern) for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, only_stars)))


def _merge(base: _V, own: _V) -> _V:
    changes: dict[str, Any] = {}
    for name in own.__struct_fields__:
        mine, inherited = getattr(own, name), getattr(base, name)
        if isinstance(mine, _MERGED) and inherited is not None:
            changes[name] = _merge(inherited, mine)
        elif mine is not None:
            changes[name] = mine
    return replace(base, **changes)
