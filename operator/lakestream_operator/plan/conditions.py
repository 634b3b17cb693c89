"""The conditions that a plan gives to resources, and the status that shows them as kstatus does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, StrEnum
from typing import Any, Self

from lakestream_operator.resources import Invalid, Parsed
from lakestream_operator.resources.parsing import FieldPath, Problem

COUNTER_SECONDS = 30  # The least time between two status writes that only move counters.
_MAX_MESSAGE_LENGTH = 2000


class Health(Enum):
    """The three states of kstatus, each named as its condition type."""

    READY = "Ready"
    RECONCILING = "Reconciling"  # Clears by itself: a reference is missing, or a store is down.
    STALLED = "Stalled"  # Stays until someone edits a resource.


class Reason(StrEnum):
    """Every reason that a condition can have. Programs match on them, so none is ever renamed."""

    health: Health

    def __new__(cls, word: str, health: Health) -> Self:
        reason = str.__new__(cls, word)
        reason._value_, reason.health = word, health
        return reason

    APPLIED = "Applied", Health.READY
    OPT_OUT_KEPT = "OptOutKept", Health.READY
    TABLE_HELD = "TableHeld", Health.READY
    DELETION_PENDING = "DeletionPending", Health.READY
    BAD_RECORDS = "BadRecords", Health.READY
    VALUES_RESCUED = "ValuesRescued", Health.READY
    MIRRORING = "Mirroring", Health.READY
    PROMOTED = "Promoted", Health.READY
    SOURCE_GREW = "SourceGrew", Health.READY
    RECORDS_MISSED = "RecordsMissed", Health.READY

    APPLYING = "Applying", Health.RECONCILING
    DELETING = "Deleting", Health.RECONCILING
    ROLLING_OUT = "RollingOut", Health.RECONCILING
    ADDRESS_PENDING = "AddressPending", Health.RECONCILING
    IMAGE_UNAVAILABLE = "ImageUnavailable", Health.RECONCILING
    UNSCHEDULABLE = "Unschedulable", Health.RECONCILING
    POD_NOT_READY = "PodNotReady", Health.RECONCILING
    BROKERS_UNREACHABLE = "BrokersUnreachable", Health.RECONCILING
    BROKER_TOO_OLD = "BrokerTooOld", Health.RECONCILING
    APPLY_FAILED = "ApplyFailed", Health.RECONCILING
    NAME_TAKEN = "NameTaken", Health.RECONCILING
    CLUSTER_NOT_FOUND = "ClusterNotFound", Health.RECONCILING
    CLUSTER_NOT_READY = "ClusterNotReady", Health.RECONCILING
    STREAM_NOT_FOUND = "StreamNotFound", Health.RECONCILING
    STREAM_NOT_READY = "StreamNotReady", Health.RECONCILING
    TOPIC_NOT_FOUND = "TopicNotFound", Health.RECONCILING
    CATALOG_NOT_FOUND = "CatalogNotFound", Health.RECONCILING
    CHECKING_CATALOG = "CheckingCatalog", Health.RECONCILING
    CATALOG_UNREACHABLE = "CatalogUnreachable", Health.RECONCILING
    REGISTRY_UNAVAILABLE = "RegistryUnavailable", Health.RECONCILING
    SECRET_NOT_FOUND = "SecretNotFound", Health.RECONCILING
    CONFIG_MAP_NOT_FOUND = "ConfigMapNotFound", Health.RECONCILING
    SERVICE_ACCOUNT_NOT_FOUND = "ServiceAccountNotFound", Health.RECONCILING
    INVALID_CERTIFICATE = "InvalidCertificate", Health.RECONCILING
    POLICY_KEPT = "PolicyKept", Health.RECONCILING
    RECOVERING = "Recovering", Health.RECONCILING
    RECOVERY_FAILED = "RecoveryFailed", Health.RECONCILING
    PROMOTING = "Promoting", Health.RECONCILING
    MIRROR_NOT_RUNNING = "MirrorNotRunning", Health.RECONCILING
    MIRROR_FAILING = "MirrorFailing", Health.RECONCILING
    SOURCE_UNREACHABLE = "SourceUnreachable", Health.RECONCILING

    INVALID_SPEC = "InvalidSpec", Health.STALLED
    INVALID_SECRET = "InvalidSecret", Health.STALLED
    INVALID_TABLE_NAME = "InvalidTableName", Health.STALLED
    FIELD_REFUSED = "FieldRefused", Health.STALLED
    SCHEMA_REFUSED = "SchemaRefused", Health.STALLED
    CHANGE_REFUSED = "ChangeRefused", Health.STALLED
    APPLY_REFUSED = "ApplyRefused", Health.STALLED
    SCALED_TO_ZERO = "ScaledToZero", Health.STALLED
    TOO_FEW_PARTITIONS = "TooFewPartitions", Health.STALLED
    NAMESPACE_NOT_ALLOWED = "NamespaceNotAllowed", Health.STALLED
    ACCESS_DENIED = "AccessDenied", Health.STALLED
    OVERRIDE_NOT_ALLOWED = "OverrideNotAllowed", Health.STALLED
    TOPIC_CONFLICT = "TopicConflict", Health.STALLED
    USERNAME_CONFLICT = "UsernameConflict", Health.STALLED
    TABLE_CONFLICT = "TableConflict", Health.STALLED
    POLICY_CONFLICT = "PolicyConflict", Health.STALLED
    TABLE_SUSPENDED = "TableSuspended", Health.STALLED
    RECOVERY_NEEDED = "RecoveryNeeded", Health.STALLED
    JOURNAL_DAMAGED = "JournalDamaged", Health.STALLED


@dataclass(frozen=True, slots=True)
class Condition:
    """Whether a resource is Ready and why, with the status fields that go with that."""

    reason: Reason
    message: str = ""
    # Status fields, by their names in the CRD. None keeps those that the status already has.
    details: Mapping[str, Any] | None = None
    # The fields at fault, by which `validate` finds their lines.
    problems: tuple[Problem, ...] = ()
    # Reached without an answer from the engine: it does not overturn an earlier Ready.
    provisional: bool = False
    # Somebody should act, as when data will go otherwise, even if the resource is Ready.
    warns: bool = False

    @property
    def health(self) -> Health:
        return self.reason.health

    @staticmethod
    def about(reason: Reason, *problems: Problem) -> "Condition":
        return Condition(reason, "; ".join(map(str, problems)), problems=problems)

    @staticmethod
    def at(reason: Reason, path: FieldPath, message: str) -> "Condition":
        return Condition.about(reason, Problem(path, message))


class SpecRejected(Exception):
    """A resource cannot be applied as things stand. `condition` says why."""

    def __init__(self, condition: Condition) -> None:
        super().__init__(condition.message)
        self.condition = condition


def refused(reason: Reason, path: FieldPath, message: str) -> SpecRejected:
    return SpecRejected(Condition.at(reason, path, message))


def without_cluster(resource: Parsed) -> Condition:
    message = f"{resource.cluster_key} does not exist"
    condition = Condition.at(Reason.CLUSTER_NOT_FOUND, ("spec", "clusterRef"), message)
    return replace(condition, details={})


def invalid(resource: Invalid) -> Condition:
    return Condition.about(Reason.INVALID_SPEC, *resource.problems)


def status_of(
    condition: Condition, previous: Mapping[str, Any], generation: int, now: datetime
) -> dict[str, Any]:
    """The whole status that shows `condition`. It equals `previous` if nothing has changed."""
    kept = {k: v for k, v in previous.items() if k not in ("conditions", "observedGeneration")}
    before = {each["type"]: each for each in previous.get("conditions", ())}
    is_current = previous.get("observedGeneration") == generation
    if condition.provisional and is_current and is_ready(previous):
        return dict(previous)
    states = {"Ready": "True" if condition.health is Health.READY else "False"}
    if condition.health is not Health.READY:
        states[condition.health.value] = "True"  # In kstatus, these exist only while true.
    conditions = [
        {
            "type": name,
            "status": state,
            "reason": condition.reason.value,
            "message": condition.message[:_MAX_MESSAGE_LENGTH],
            "observedGeneration": generation,
            "lastTransitionTime": before[name].get("lastTransitionTime", timestamp(now))
            if before.get(name, {}).get("status") == state
            else timestamp(now),
        }
        for name, state in states.items()
    ]
    details = kept if condition.details is None else condition.details
    return {**details, "observedGeneration": generation, "conditions": conditions}


def ready_condition(status: Mapping[str, Any]) -> dict[str, Any]:
    return next((each for each in status.get("conditions", ()) if each["type"] == "Ready"), {})


def is_ready(status: Mapping[str, Any]) -> bool:
    return ready_condition(status).get("status") == "True"


def only_counters_differ(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether a status write may wait until `COUNTER_SECONDS` after the last one."""
    return _without_counters(one) == _without_counters(other)


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _without_counters(status: Mapping[str, Any]) -> dict[str, Any]:
    main, *additional = (
        {name: table.get(name) for name in ("state", "table", "message", "policy")}
        for table in (status.get("materialization", {}), *status.get("additionalTables", ()))
    )
    journal = status.get("journal", {})
    # Whether it has a lag says whether the brokers answer.
    journal_facts = journal.get("message"), "lagSeconds" in journal
    if "topicCounts" in status:
        # Which of a mirror's healthy topics are listed depends on their lag.
        notable = [
            (t["name"], t["state"], t["message"])
            for t in status.get("topics", ())
            if "message" in t
        ]
        return {
            **status,
            "topics": notable,
            **dict.fromkeys(("lag", "lagSeconds", "groups", "schemas")),
        }
    tables = {"materialization": main, "additionalTables": additional}
    return {**status, **tables, "records": None, "journal": journal_facts}
