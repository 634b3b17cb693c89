"""Decides which policy each namespace and stream gets, and which stream may write which table.

A namespace's *baseline* is its policy without `streamRef`. A policy whose resource is gone is
withdrawn, unless `withdrawal.policy_kept` finds that unsafe.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from lakestream.api import admin, capabilities, column_rules, resolution, transforms, zero_copy
from lakestream.api.capabilities import Refusal
from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import WAITING, CdcFormat, Framework, TableCatalog, WriteMode
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.resolution import Resolution
from lakestream.api.safeguards import intended_table
from lakestream.api.status import MaterializationState, MaterializationStatus
from lakestream.api.streams import Namespace, SchemaType, Stream
from lakestream.api.tables import MAIN, seen_by, views
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected, refused
from lakestream_operator.plan.engine import withdrawal
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import (
    declared_policy,
    fields_refused,
    owner_of,
    refuse_fields,
)
from lakestream_operator.plan.engine.declared import Declared, invalid_transforms, winner_among
from lakestream_operator.resources import Key, MaterializationPolicy
from lakestream_operator.resources.parsing import FieldPath, suggestion

# The owner of a policy that the operator itself set, to stop tables. No resource has this name.
OPERATOR = "(operator)"
_BASELINE_REFUSED = "it waits for its baseline, which has a transform and is refused"

# Identifies a table by its catalog, connection overrides, namespace and name.
_Table = tuple[str, tuple[tuple[str, str], ...], str, str]


def plan_baselines(
    changeset: ChangeSet, policies: Declared[MaterializationPolicy], disallowed: Collection[str]
) -> dict[Key, Condition]:
    """Plans each namespace's baseline. `disallowed` are the namespaces that the cluster refuses.

    Where a baseline is kept after its resource is gone, returns a condition for each Stream whose
    table it protects. The cluster gets the condition for a topic that has no Stream.
    """
    claims = defaultdict(list)
    kept: dict[Key, Condition] = {}
    for policy in policies.active.values():
        if policy.spec.stream_ref is None:
            claims[policy.metadata.namespace].append(policy)
    declared = {name for name, known in changeset.draft.namespaces.items() if known.policy_owner}
    invalid = {ns: name for (ns, of), name in invalid_transforms(policies).items() if not of}
    for name in sorted({*claims, *declared, *invalid, *disallowed}.difference(changeset.unseen)):
        current = changeset.draft.namespaces.get(name, Namespace(name))
        if not changeset.cluster.allows(name):
            # An empty baseline, so that the cluster's default does not take the streams over.
            if name in changeset.draft.namespaces:
                _set_baseline(changeset, current, Policy(), OPERATOR)
            continue
        owner = current.policy_owner
        frozen = (name, owner) in policies.frozen
        winner = winner_among(claims[name], owner, frozen)
        if not frozen:
            owner = winner.metadata.name if winner else ""
        for policy in claims[name]:
            if policy is winner:
                changeset.conditions[policy.key] = _plan_baseline(changeset, current, policy)
            else:
                message = f"MaterializationPolicy {owner} is already this namespace's baseline"
                conflict = Condition.at(Reason.POLICY_CONFLICT, ("spec",), message)
                changeset.conditions[policy.key] = conflict
        if not owner and name in invalid and current.materialization is None:
            _set_baseline(changeset, current, WAITING, invalid[name])
        elif not owner:
            kept |= _withdraw_baseline(changeset, current)
    return kept


def check_baseline(catalog: Catalog, policy: Policy, namespace: str | None, at: FieldPath) -> None:
    """Raises unless the baseline can be applied. `namespace` is None for the cluster's default."""
    _require_catalog(catalog, policy, at)
    table_catalog = catalog.table_catalogs[policy.catalog_ref or ""]
    refuse_fields(at, zero_copy.refused_in_policy(table_catalog, policy))
    refuse_fields(at, capabilities.refused_in_policy(table_catalog.type, policy))
    refuse_fields(at, _untyped(policy, policy.default_schema_type))
    prefix = None
    if naming := policy.table_naming:
        template, prefix = naming.table_name_template, naming.table_namespace_prefix
        keys = (part.partition("}")[0] for part in template.split("${stream.property.")[1:])
        try:
            resolution.expand(template, Stream("any", "any", properties=dict.fromkeys(keys, "any")))
        except InvalidArgument as error:
            path = (*at, "tableNaming", "tableNameTemplate")
            raise refused(Reason.INVALID_SPEC, path, str(error)) from None
    if namespace is not None:
        target = resolution.portable(prefix or namespace)
        path = (*at, "tableNaming", "tableNamespacePrefix") if prefix else (*at, "catalogRef")
        _require_access(table_catalog, namespace, target, path)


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
            _require_catalog(self._draft, own if own.catalog_ref else baseline or own, ("spec",))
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
        untyped = _untyped(resolved.policy, schema_type)
        if untyped and not self._is_partitioned_so(stream, policy_name, resolved):
            raise partitions_refused(own, untyped)
        path = ("spec", "tableIdentifier") if own and own.table_identifier else ("spec",)
        table_catalog = self._draft.table_catalogs[resolved.catalog.name]
        _require_access(table_catalog, stream.namespace, resolved.table.namespace, path)

    def _is_partitioned_so(self, stream: Stream, name: str, wanted: Resolution) -> bool:
        """Whether the table takes rows with these partitions already. Connect's JSON has types."""
        before, progress = self._before.by_id.get(stream.id), self._report.progress.get(stream.id)
        view = views(before).get(name) if before else None
        resolved = _resolved(self._before, view) if view else None
        status = _statuses(progress).get(name) if progress else None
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


def reads_envelopes(policy: Policy) -> bool:
    """Whether values are Debezium's events, and not the rows themselves."""
    framework = policy.framework or Framework()
    flat = framework.cdc is not None and framework.cdc.format == CdcFormat.FLAT
    return framework.write_mode == WriteMode.CDC and not flat


def partitions_refused(own: Policy | None, refusals: Iterable[Refusal]) -> SpecRejected:
    """Refuses a partitioning that does not suit a stream's schema. It may be the baseline's."""
    if own and own.table and own.table.partition_by:
        return fields_refused(("spec",), refusals)
    message = "; ".join(f"the baseline's {refusal}" for refusal in refusals)
    return refused(Reason.FIELD_REFUSED, ("spec",) if own else ("spec", "schema"), message)


def add_table_states(changeset: ChangeSet, policies: Declared[MaterializationPolicy]) -> None:
    """Adds to each policy's condition how many tables it has, and why any has stopped."""
    if not policies.active:
        return
    catalog = changeset.report.catalog
    total: Counter[tuple[str, str]] = Counter()
    running: Counter[tuple[str, str]] = Counter()
    stopped = {}
    for stream_id, progress in changeset.report.progress.items():
        if (stream := catalog.by_id.get(stream_id)) is None:
            continue
        for policy_name, status in _statuses(progress).items():
            own = stream.namespace, policy_name or owner_of(stream).policy
            baseline = stream.namespace, catalog.namespaces[stream.namespace].policy_owner
            for name in own, baseline:
                total[name] += 1
                running[name] += status.state is MaterializationState.RUNNING
            if status.state is MaterializationState.SUSPENDED:
                stopped[own] = status.message
            declared = stream.additional.get(policy_name, stream.policy)
            if status.rebuild_refused and not (declared and declared.rebuild_token):
                stopped[baseline] = status.message
    for name, policy in policies.active.items():
        condition = changeset.conditions[policy.key]
        if condition.health is Health.READY:
            suspended = Condition(Reason.TABLE_SUSPENDED, stopped.get(name, ""))
            state = suspended if name in stopped else READY
            condition = _missing_topic(changeset.draft, policy) or state
        counts = {"total": total[name], "running": running[name]}
        changeset.conditions[policy.key] = replace(condition, details={"streams": counts})


def add_kept_baselines(changeset: ChangeSet, kept: Mapping[Key, Condition]) -> None:
    """Puts what `plan_baselines` returned on the resources that are otherwise Ready."""
    for key, why in kept.items():
        if (condition := changeset.conditions.get(key)) and condition.health is Health.READY:
            # One tenant's mistake does not make the cluster unready, so that only gets the message.
            shown = why if key.kind == "Stream" else replace(condition, message=why.message)
            changeset.conditions[key] = replace(shown, details=condition.details)


def _untyped(policy: Policy, schema_type: str | None) -> list[Refusal]:
    # An adopted table gives its fields their types, and Debezium's JSON usually declares them.
    if schema_type != SchemaType.JSON or policy.adopt_existing or reads_envelopes(policy):
        return []
    return list(map(Refusal._make, column_rules.untyped_partitions(policy)))


def _missing_topic(catalog: Catalog, policy: MaterializationPolicy) -> Condition | None:
    handling = policy.spec.framework and policy.spec.framework.error_handling
    if not handling or not handling.dlq_topic:
        return None
    namespace, stream = policy.metadata.namespace, catalog.topics.get(handling.dlq_topic)
    if stream and stream.namespace == namespace:
        return None
    path = ("spec", "framework", "errorHandling", "dlqTopic")
    message = f"namespace {namespace} has no topic {handling.dlq_topic}; declare a Stream for it"
    return Condition.at(Reason.TOPIC_NOT_FOUND, path, message)


def _plan_baseline(
    changeset: ChangeSet, current: Namespace, resource: MaterializationPolicy
) -> Condition:
    policy, name = declared_policy(resource.spec), resource.metadata.name
    try:
        check_baseline(changeset.draft, policy, current.name, ("spec",))
    except SpecRejected as rejected:
        # The last good baseline stays. A new namespace waits, rather than use the default.
        last = current.materialization if current.name in changeset.draft.namespaces else Policy()
        # Nor does any table go on without the masks that a first baseline was to bring.
        if transforms.does_anything(policy.transform) and last in (None, Policy()):
            last = WAITING
        _set_baseline(changeset, current, last, name)
        return rejected.condition
    return _set_baseline(changeset, current, policy, name)


def _withdraw_baseline(changeset: ChangeSet, current: Namespace) -> dict[Key, Condition]:
    before, name, kept = changeset.draft, current.policy_owner, {}
    if current.materialization and before.settings.materialization:
        after = before.after({("namespaces", current.name): None}, before.version)
        for stream in (s for s in before.streams.values() if s.namespace == current.name):
            declared = owner_of(stream).name
            key = Key("Stream", current.name, declared) if declared else changeset.cluster.key
            for view in views(stream).values():
                beneath = intended_table(after, view)
                if why := withdrawal.policy_kept(name, before, view, beneath, changeset.report):
                    kept[key] = why
    if not kept:
        _set_baseline(changeset, current, None, "")
    return kept


def _set_baseline(
    changeset: ChangeSet, current: Namespace, policy: Policy | None, owner: str
) -> Condition:
    if (current.materialization, current.policy_owner) == (policy, owner):
        return READY
    return changeset.propose(admin.SetBaseline(current.name, policy, owner))


def _require_catalog(catalog: Catalog, policy: Policy, at: FieldPath) -> None:
    name = policy.catalog_ref
    if name not in catalog.table_catalogs:
        message = (
            f"TableCatalog {name} does not exist in the cluster's namespace, "
            f"or is not applied yet{suggestion(name, catalog.table_catalogs)}"
            if name
            else "is needed, since this namespace has no baseline that names a catalog"
        )
        raise refused(Reason.CATALOG_NOT_FOUND, (*at, "catalogRef"), message)


def _require_access(catalog: TableCatalog, namespace: str, target: str, at: FieldPath) -> None:
    if not resolution.may_write(catalog, namespace, target):
        message = (
            f"TableCatalog {catalog.name} does not let namespace {namespace} write to the table "
            f"namespace {target}; add it to the catalog's spec.access"
        )
        raise refused(Reason.ACCESS_DENIED, at, message)


def _resolved(catalog: Catalog, stream: Stream) -> Resolution | None:
    try:
        return catalog.resolve(stream)
    except InvalidArgument:
        return None


def _statuses(progress: admin.Progress) -> dict[str, MaterializationStatus]:
    return ({MAIN: progress.table} if progress.table else {}) | progress.additional


def _tables(catalog: Catalog, stream: Stream) -> dict[str, _Table]:
    found = {name: _table(_resolved(catalog, view)) for name, view in views(stream).items()}
    return {name: table for name, table in found.items() if table}


def _table(resolved: Resolution | None) -> _Table | None:
    if resolved is None or resolved.catalog.type == "NONE":
        return None
    overrides = tuple(sorted((resolved.policy.connection_overrides or {}).items()))
    return resolved.catalog.name, overrides, resolved.table.namespace, resolved.table.name
