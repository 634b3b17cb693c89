"""Plans the settings that the engine keeps for the whole cluster, from the LakestreamCluster."""

from msgspec import structs

from lakestream.api import admin, transforms, unknown_fields
from lakestream.api.policy import WAITING
from lakestream_operator.plan.conditions import Condition, SpecRejected
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.baselines import check_baseline
from lakestream_operator.plan.engine.changeset import READY, ChangeSet


def plan_settings(changeset: ChangeSet) -> Condition:
    """Returns the settings' condition. A refused default policy leaves the last good one."""
    spec, current = changeset.cluster.spec, changeset.draft.settings
    given = spec.default_materialization
    default, error = convert.declared_policy(given) if given else None, None
    try:
        if default:
            check_baseline(changeset.draft, default, None, ("spec", "defaultMaterialization"))
    except SpecRejected as rejected:
        # No table goes on without the masks that a first default was to bring.
        hides = default is not None and transforms.does_anything(default.transform)
        default = current.materialization or (WAITING if hides else None)
        error = rejected.condition
    wanted = structs.replace(
        current,
        namespace=changeset.cluster.metadata.namespace,
        auto_create_topics=spec.kafka.auto_create_topics,
        default_partitions=spec.kafka.default_partitions,
        gc_paused=spec.gc.paused,
        materialization=default,
    )
    fields = unknown_fields.differing(current, wanted)
    outcome = changeset.propose(admin.SetSettings(wanted, fields)) if fields else READY
    return error or outcome
