"""What a plan concludes about a resource, and the kstatus that says so."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from lakestream_operator.resources.parsing import FieldPath, Problem

COUNTER_SECONDS = 30
_MAX_MESSAGE_LENGTH = 2000


class Health(Enum):
    READY = "Ready"
    RECONCILING = "Reconciling"  # clears by itself: a reference is missing, a store is down
    STALLED = "Stalled"  # stays until someone edits a resource


@dataclass(frozen=True, slots=True)
class Verdict:
    health: Health
    reason: str
    message: str = ""
    # Status fields, by their names in the CRD. None keeps those that the status already has.
    details: Mapping[str, Any] | None = None
    # The fields at fault, by which `validate` finds their lines.
    problems: tuple[Problem, ...] = ()
    # Reached without an answer from the engine: it does not overturn an earlier Ready.
    provisional: bool = False

    @staticmethod
    def about(health: Health, reason: str, *problems: Problem) -> "Verdict":
        return Verdict(health, reason, "; ".join(map(str, problems)), problems=problems)


class Refused(Exception):
    """A resource cannot be applied as it stands."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict


def refused(reason: str, path: FieldPath, message: str, health: Health = Health.STALLED) -> Refused:
    return Refused(Verdict.about(health, reason, Problem(path, message)))


def status_of(
    verdict: Verdict, previous: Mapping[str, Any], generation: int, now: datetime
) -> dict[str, Any]:
    """The whole status. It equals `previous` when there is nothing new to say."""
    kept = {k: v for k, v in previous.items() if k not in ("conditions", "observedGeneration")}
    before = {condition["type"]: condition for condition in previous.get("conditions", ())}
    was_ready = before.get("Ready", {}).get("status") == "True"
    if verdict.provisional and was_ready and previous.get("observedGeneration") == generation:
        return dict(previous)
    states = {"Ready": "True" if verdict.health is Health.READY else "False"}
    if verdict.health is not Health.READY:
        states[verdict.health.value] = "True"  # kstatus: abnormal conditions exist only when true
    conditions = [
        {
            "type": name,
            "status": state,
            "reason": verdict.reason,
            "message": verdict.message[:_MAX_MESSAGE_LENGTH],
            "observedGeneration": generation,
            "lastTransitionTime": before[name].get("lastTransitionTime", timestamp(now))
            if before.get(name, {}).get("status") == state
            else timestamp(now),
        }
        for name, state in states.items()
    ]
    details = kept if verdict.details is None else verdict.details
    return {**details, "observedGeneration": generation, "conditions": conditions}


def only_counters_differ(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether a status write may wait until `COUNTER_SECONDS` after the last one."""
    return _without_counters(one) == _without_counters(other)


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _without_counters(status: Mapping[str, Any]) -> dict[str, Any]:
    table = status.get("materialization", {})
    facts = {name: table.get(name) for name in ("state", "table", "message")}
    return {**status, "records": None, "materialization": facts}
