"""Decides which baseline each namespace gets.

A namespace's *baseline* is its policy without `streamRef`. A policy whose resource is gone is
withdrawn, unless `withdrawal.policy_kept` finds that unsafe.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from lakestream.api import admin, capabilities, resolution, transforms, zero_copy
from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import WAITING
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.safeguards import intended_table
from lakestream.api.streams import Namespace, Stream
from lakestream.api.tables import views
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected, refused
from lakestream_operator.plan.engine import withdrawal
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import (
    declared_policy,
    owner_of,
    refuse_fields,
)
from lakestream_operator.plan.engine.declared import Declared, invalid_transforms, winner_among
from lakestream_operator.plan.engine.policies import (
    OPERATOR,
    require_access,
    require_catalog,
    untyped,
)
from lakestream_operator.resources import Key, MaterializationPolicy
from lakestream_operator.resources.parsing import FieldPath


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
    require_catalog(catalog, policy, at)
    table_catalog = catalog.table_catalogs[policy.catalog_ref or ""]
    refuse_fields(at, zero_copy.refused_in_policy(table_catalog, policy))
    refuse_fields(at, capabilities.refused_in_policy(table_catalog.type, policy))
    refuse_fields(at, untyped(policy, policy.default_schema_type))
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
        require_access(table_catalog, namespace, target, path)


def add_kept_baselines(changeset: ChangeSet, kept: Mapping[Key, Condition]) -> None:
    """Puts what `plan_baselines` returned on the resources that are otherwise Ready."""
    for key, why in kept.items():
        if (condition := changeset.conditions.get(key)) and condition.health is Health.READY:
            # One tenant's mistake does not make the cluster unready, so that only gets the message.
            shown = why if key.kind == "Stream" else replace(condition, message=why.message)
            changeset.conditions[key] = replace(shown, details=condition.details)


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
