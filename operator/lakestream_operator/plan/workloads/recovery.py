"""Says on a cluster that its database needs a recovery, how to start that, and how it goes."""

import re
from collections.abc import Iterable
from dataclasses import replace

from lakestream.api.overview import JournalStatus
from lakestream.roles.recovery_state import SKIP_DAMAGE, RecoveryState, Stage, asks_for
from lakestream_operator.plan.conditions import Condition, Health, Reason
from lakestream_operator.plan.workloads.naming import part
from lakestream_operator.resources import LakestreamCluster

_UNPAIRED = re.compile(r"stopped: .*the database is (empty|behind)")


def recovery_condition(
    cluster: LakestreamCluster, unready_reasons: Iterable[str], gc_fault: Condition | None
) -> Condition | None:
    """None unless a pod waits for a recovery. `gc_fault` is what ails the pod that would run it."""
    states = filter(None, map(RecoveryState.parse, unready_reasons))
    state = min(states, key=lambda each: list(Stage).index(each.stage), default=None)
    if state is None:
        return None
    token, stage, detail = state
    given, log = cluster.spec.recover, f"see kubectl logs {_gc_container(cluster)}"
    if stage is Stage.RUNNING:
        earlier = f". Before this attempt, {gc_fault.message}" if gc_fault else ""
        return Condition(Reason.RECOVERING, f"{state}; {log}{earlier}")
    # The values are quoted, since YAML reads a token such as 1234567e-1 as a number.
    if stage is Stage.DAMAGED and given != token + SKIP_DAMAGE:
        message = f'{detail} with spec.recover: "{token}{SKIP_DAMAGE}", which gives up the rest'
        return Condition(Reason.JOURNAL_DAMAGED, message)
    if stage is Stage.FAILED:
        return Condition(Reason.RECOVERY_FAILED, f"{state}. It is tried again; {log}")
    if asks_for(given, token):
        waiting = Condition(Reason.RECOVERING, f"recovery {token} waits for the GC pod; {log}")
        return gc_fault or waiting
    other = f' (it is "{given}", which does not name this recovery)' if given else ""
    message = (
        f"{detail}. This may merely be the wrong database or bucket: if so, correct that. To "
        "rebuild this database from the bucket, which stops every process that uses the bucket "
        f'with another database, set spec.recover: "{token}"{other}'
    )
    return Condition(Reason.RECOVERY_NEEDED, message)


def with_recovery_note(
    condition: Condition, cluster: LakestreamCluster, journal: JournalStatus | None
) -> Condition:
    """Says when `spec.recover` may not do what its author expects."""
    given = cluster.spec.recover
    if given and cluster.spec.image and _UNPAIRED.search(condition.message):
        note = "If spec.image is a release without the journal, it ignores spec.recover"
        return replace(condition, message=f"{condition.message}. {note}")
    if condition.health is Health.READY and journal and asks_for(given, journal.next_recovery):
        note = (
            "spec.recover names a recovery that has not happened, and would start it on any empty "
            "or outdated database: remove it"
        )
        message = ". ".join(filter(None, [condition.message, note]))
        return replace(condition, message=message, warns=True)
    return condition


def _gc_container(cluster: LakestreamCluster) -> str:
    if cluster.is_embedded:
        return f"{part(cluster, 'broker').name}-0 -c gc"
    return f"deployment/{part(cluster, 'gc').name}"
