"""Checks a stream's policies, and decides which of them may write which table."""

from collections.abc import Collection, Mapping

from msgspec import structs

from lakestream.api import capabilities, zero_copy
from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import WAITING
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.resolution import Resolution
from lakestream.api.safeguards import intended_table
from lakestream.api.streams import Stream
from lakestream.api.tables import MAIN, seen_by, views
from lakestream_operator.plan.conditions import Condition, Reason, refused
from lakestream_operator.plan.engine import withdrawal
from lakestream_operator.plan.engine.changeset import ChangeSet
from lakestream_operator.plan.engine.convert import (
    refuse_fields,
)
from lakestream_operator.plan.engine.policies import (
    OPERATOR,
    partitions_refused,
    require_access,
    require_catalog,
    untyped,
)
from lakestream_operator.plan.engine.table_states import statuses_of

_BASELINE_REFUSED = "it waits for its baseline, which has a transform and is refused"

# Identifies a table by its catalog, connection overrides, namespace and name.
_Table = tuple[str, tuple[tuple[str, str], ...], str, str]


class TableOwnership:
    """Decides which stream writes which table. A stream never loses a table that it writes."""

    def __init__(
        self, changeset: ChangeSet, allowed_overrides: Mapping[str, Collection[str]]
    ) -> None:
        self._report = changeset.report
        self._before, self._draft = changeset.report.catalog, changeset.draft
        self._allowed_overrides = allowed_overrides
        self._writers: dict[_Table, Stream] | None = None

    def check(self, stream: Stream, policy_name: str = MAIN) -> None:
        """Raises unless the policy that sees this `stream` can be applied over its baseline."""
        own = stream.policy
        if own and (own.enabled is False or own == WAITING):
            return
        if own:
            baseline = self._draft.baseline(stream.namespace)
            if baseline == WAITING:
                raise refused(Reason.FIELD_REFUSED, ("spec",), _BASELINE_REFUSED)
            require_catalog(self._draft, own if own.catalog_ref else baseline or own, ("spec",))
        try:
            resolved = self._draft.resolve(stream)
        except InvalidArgument as error:
            raise refused(Reason.INVALID_TABLE_NAME, ("spec",), str(error)) from None
        if resolved is None:
            return
        if compacted := zero_copy.refused_in_topic(resolved.policy, stream.config):
            if own:
                refuse_fields(("spec",), compacted)
            raise refused(Reason.FIELD_REFUSED, ("spec",), f"the baseline's {compacted[0]}")
        if own:
            refuse_fields(
                ("spec",), zero_copy.refused_in_policy(resolved.catalog, resolved.policy, own)
            )
            refusals = capabilities.refused_in_policy(resolved.catalog.type, resolved.policy, own)
            refuse_fields(("spec",), refusals)
        schema_type = resolved.policy.default_schema_type or stream.schema.type
        unsuited = untyped(resolved.policy, schema_type)
        if unsuited and not self._is_partitioned_so(stream, policy_name, resolved):
            raise partitions_refused(own, unsuited)
        path = ("spec", "tableIdentifier") if own and own.table_identifier else ("spec",)
        table_catalog = self._draft.table_catalogs[resolved.catalog.name]
        require_access(table_catalog, stream.namespace, resolved.table.namespace, path)

    def _is_partitioned_so(self, stream: Stream, name: str, wanted: Resolution) -> bool:
        """Whether the table takes rows with these partitions already. Connect's JSON has types."""
        before, progress = self._before.by_id.get(stream.id), self._report.progress.get(stream.id)
        view = views(before).get(name) if before else None
        resolved = _resolved(self._before, view) if view else None
        status = statuses_of(progress).get(name) if progress else None
        if not (resolved and status and status.last_commit_ms):
            return False
        old, new = (each.policy.table for each in (resolved, wanted))
        return bool(old and new and old.partition_by == new.partition_by)

    def had_table(self, stream: Stream) -> bool:
        before = self._before.by_id.get(stream.id)
        return bool(before and intended_table(self._before, before))

    def withdraw(self, stream: Stream, name: str) -> tuple[Policy | None, Condition | None]:
        """The policy that the stream keeps once the resource `name` is gone, if any, and why."""
        if stream.policy in (None, WAITING) or name == OPERATOR:
            return None, None
        if self._draft.opts_out(stream):
            message = (
                f"MaterializationPolicy {name} no longer applies, and the stream still gets no "
                "table; a policy with streamRef gives it one"
            )
            return Policy(enabled=False), Condition(Reason.OPT_OUT_KEPT, message)
        beneath = intended_table(self._draft, structs.replace(stream, policy=None))
        kept = withdrawal.policy_kept(name, self._draft, stream, beneath, self._report)
        return stream.policy if kept else None, kept

    def claim(self, stream: Stream, policy_name: str = MAIN) -> None:
        """Reserves that policy's table, or raises. A refused policy must not stay in the engine."""
        view = seen_by(stream, policy_name)
        resolved = _resolved(self._draft, view)
        if resolved is None:
            return
        name = resolved.catalog.name
        allowed = self._allowed_overrides.get(name)
        for key in resolved.policy.connection_overrides or ():
            if allowed is not None and key not in allowed:
                message = f"TableCatalog {name} does not list it in allowedOverrides"
                at = ("spec", "connectionOverrides", key)
                raise refused(Reason.OVERRIDE_NOT_ALLOWED, at, message)
        table = _table(resolved)
        before = self._before.by_id.get(stream.id)
        had = _tables(self._before, before) if before else {}
        if table is None or had.get(policy_name) == table:
            return
        if self._writers is None:
            self._writers = {
                written: writer
                for writer in self._before.streams.values()
                for written in _tables(self._before, writer).values()
            }
        writer = self._writers.setdefault(table, stream)
        has = _tables(self._draft, stream)
        rival = next((n for n in has if n != policy_name and has[n] == table), None)
        if rival is not None:
            other = f"MaterializationPolicy {rival}" if rival else "the stream's main policy"
        elif (writer.namespace, writer.topic) == (stream.namespace, stream.topic):
            return
        elif writer.namespace == stream.namespace:
            other = f"topic {writer.logical_name}"
        else:
            other = "a topic of another namespace"
        message = (
            f"table {resolved.full_name} is already written by {other}; "
            "give this stream another with a policy's tableIdentifier"
        )
        explicit = view.policy and view.policy.table_identifier
        path = ("spec", "tableIdentifier") if explicit else ("spec",)
        raise refused(Reason.TABLE_CONFLICT, path, message)


def _resolved(catalog: Catalog, stream: Stream) -> Resolution | None:
    try:
        return catalog.resolve(stream)
    except InvalidArgument:
        return None


def _tables(catalog: Catalog, stream: Stream) -> dict[str, _Table]:
    found = {name: _table(_resolved(catalog, view)) for name, view in views(stream).items()}
    return {name: table for name, table in found.items() if table}


def _table(resolved: Resolution | None) -> _Table | None:
    if resolved is None or resolved.catalog.type == "NONE":
        return None
    overrides = tuple(sorted((resolved.policy.connection_overrides or {}).items()))
    return resolved.catalog.name, overrides, resolved.table.namespace, resolved.table.name
