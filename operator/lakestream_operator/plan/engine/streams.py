"""Decides which Stream owns each topic, and plans the topic's settings and policy.

A topic is dropped only for a Stream that owns it, asks for it, and is being deleted. Nothing that
is merely absent, suspended or refused erases data or resets a setting.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from operator import is_not
from typing import Any, NamedTuple

from msgspec.structs import replace

from lakestream.api import admin, streams, unknown_fields
from lakestream.api.policy import WAITING
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.status import MaterializationStatus
from lakestream_operator.plan.conditions import Condition, Health, Reason, SpecRejected, timestamp
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.additional import with_additional
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import owner_of
from lakestream_operator.plan.engine.declared import (
    Declared,
    invalid_transforms,
    seniority,
    winner_among,
)
from lakestream_operator.plan.engine.ownership import TableOwnership
from lakestream_operator.plan.engine.policies import OPERATOR
from lakestream_operator.resources import Key, MaterializationPolicy, Stream

_DELETING = Condition(Reason.DELETING, "Waiting for the cluster to drop the topic")


class _Settled(NamedTuple):
    """A Stream that needed no change and had no problem. It is skipped until an input changes."""

    resource: Stream
    stream: streams.Stream
    policies: list[MaterializationPolicy]  # All that name it.
    baseline: Policy | None
    progress: admin.Progress | None
    condition: Condition


@dataclasses.dataclass
class Memory:
    """The Streams that needed no work in the last pass, by topic. There may be thousands."""

    settled: dict[str, _Settled] = dataclasses.field(default_factory=dict)
    catalogs: object = None  # The table catalogs and allowed overrides under which they settled.


class StreamPlanner:
    """Plans all topics in one pass. Afterwards, `memory` is for the next pass to start from."""

    def __init__(
        self,
        changeset: ChangeSet,
        declared: Declared[Stream],
        policies: Declared[MaterializationPolicy],
        allowed_overrides: Mapping[str, Collection[str]],
    ) -> None:
        self.memory = Memory(catalogs=(changeset.draft.table_catalogs, allowed_overrides))
        self._changeset, self._declared, self._policies = changeset, declared, policies
        self._tables = TableOwnership(changeset, allowed_overrides)
        self._invalid = invalid_transforms(policies)
        self._topics = changeset.report.catalog.topics
        self._claims: dict[str, list[Stream]] = defaultdict(list)
        for resource in declared.active.values():
            self._claims[resource.topic].append(resource)
        # The name of a Stream that claims the topic, by namespace and topic, applied or not.
        self._claimants = {
            (r.metadata.namespace, r.topic): r.metadata.name
            for r in (*declared.frozen.values(), *declared.active.values())
        }
        self._policies_of: dict[tuple[str, str], list[MaterializationPolicy]] = defaultdict(list)
        for policy in policies.active.values():
            if ref := policy.spec.stream_ref:
                self._policies_of[policy.metadata.namespace, ref.name].append(policy)

    def plan(self, last: Memory) -> set[Key]:
        """Plans every topic, and returns the Streams that must hold the finalizer."""
        earlier = last.settled if last.catalogs == self.memory.catalogs else {}
        finalizers = {r.key for r in self._declared.deleting if self._drops(r)}
        erased = {r.topic for r in self._declared.deleting if r.key in finalizers}
        unsettled = []
        for topic, claims in self._claims.items():
            known = earlier.get(topic)
            if topic not in erased and not (known and self._still_holds(known, claims)):
                unsettled.append((topic, self._winner(topic, claims)))
        # Oldest first, because they may also compete for a table.
        for resource in sorted((winner for _, winner in unsettled if winner), key=seniority):
            self._plan_stream(resource)
        for topic, stream in self._topics.items():
            if not self._claims.get(topic) and topic not in erased:
                self._plan_unclaimed(stream)
        for topic, winner in unsettled:
            if winner is None and topic in self._topics:
                self._plan_unclaimed(self._topics[topic])
        for topic in erased:
            self._winner(topic, self._claims.get(topic, []))
        self._explain_waiting_policies()
        lasting = (*self._declared.active.values(), *self._declared.frozen.values())
        return finalizers | {
            r.key for r in lasting if isinstance(r, Stream) and r.spec.deletion_policy == "Delete"
        }

    def _drops(self, resource: Stream) -> bool:
        """Plans to drop a deleted Stream's topic if it may, and returns whether it did so."""
        stream, namespace = self._topics.get(resource.topic), resource.metadata.namespace
        if not erases_topic(resource):
            return False
        if stream is None or stream.owner is None or stream.namespace != namespace:
            return False
        if (stream.owner.name, stream.owner.uid) != (resource.metadata.name, resource.metadata.uid):
            return False
        heirs = (*self._claims.get(resource.topic, ()), *self._declared.frozen.values())
        if any((r.metadata.namespace, r.topic) == (namespace, resource.topic) for r in heirs):
            return False
        self._changeset.propose(admin.DropStream(stream.id, stream.version))
        self._changeset.conditions[resource.key] = _DELETING
        return True

    def _still_holds(self, known: _Settled, claims: list[Stream]) -> bool:
        resource, stream, applied, baseline, progress, condition = known
        key = resource.key
        policies = self._policies_of.get(key.namespaced_name, ())
        if (
            len(claims) > 1
            or claims[0] is not resource
            or key.namespaced_name in self._invalid
            or self._topics.get(resource.topic) is not stream
            or self._changeset.draft.baseline(stream.namespace) != baseline
            or len(policies) != len(applied)
            or any(map(is_not, policies, applied))
        ):
            return False
        if (now := self._changeset.report.progress.get(stream.id)) != progress:
            condition = dataclasses.replace(condition, details=_details(stream, now))
            known = known._replace(progress=now, condition=condition)
        self.memory.settled[resource.topic], self._changeset.conditions[key] = known, condition
        for policy in applied:
            self._changeset.conditions[policy.key] = READY
        return True

    def _winner(self, topic: str, claims: list[Stream]) -> Stream | None:
        """The active Stream that gets the topic, if any. The others get a conflict condition."""
        stream = self._topics.get(topic)
        eligible = [r for r in claims if not stream or r.metadata.namespace == stream.namespace]
        owner = (stream.namespace, stream.owner.name) if stream and stream.owner else ("", "")
        namespace, name = owner
        if winner := winner_among(eligible, name, owner in self._declared.frozen):
            namespace, name = winner.key.namespaced_name
        for loser in claims:
            if loser is not winner:
                same = loser.metadata.namespace == namespace
                holder = f"Stream {name}" if same else "another namespace"
                message = f"topic {topic} belongs to {holder}; choose another topicName"
                condition = Condition.at(Reason.TOPIC_CONFLICT, ("spec", "topicName"), message)
                self._changeset.conditions[loser.key] = dataclasses.replace(condition, details={})
        return winner

    def _plan_stream(self, resource: Stream) -> None:
        topic, conditions = resource.topic, self._changeset.conditions
        current = self._topics.get(topic)
        progress = self._changeset.report.progress.get(current.id) if current else None
        details = _details(current, progress) if current else {}
        try:
            declared = convert.declared_stream(resource)
        except SpecRejected as rejected:
            conditions[resource.key] = dataclasses.replace(rejected.condition, details=details)
            if current:
                self._plan_unclaimed(current)
            return
        named = {streams.LOGICAL_NAME: topic}
        new = streams.Stream(resource.metadata.namespace, topic, topic=topic, properties=named)
        wanted, errors, error = self._with_policies(declared.onto(current or new))
        existing = len(current.log_ids) if current else 1
        outcome = self._set(current, wanted, max(existing, declared.partitions or 1))
        condition = outcome
        # A policy is sent with its stream, so it waits while that is refused.
        sent = _waiting(resource.key.namespaced_name, True) if outcome.problems else outcome
        conditions |= {key: own or sent for key, own in errors.items()}
        if error and outcome.health is not Health.STALLED:
            condition = error if outcome is READY or error.health is not Health.READY else outcome
        if declared.partitions and declared.partitions < existing:
            message = f"topic {topic} has {existing} partitions, and they only grow"
            condition = Condition.at(Reason.TOO_FEW_PARTITIONS, ("spec", "partitions"), message)
        conditions[resource.key] = dataclasses.replace(condition, details=details)
        policies = self._policies_of.get(resource.key.namespaced_name, [])
        in_force = {owner_of(wanted).policy, *wanted.additional} - {""}
        applied = {key.name for key, own in errors.items() if own is None}
        is_whole = in_force == applied and len(applied) == len(policies)
        if current and condition is READY and not error and is_whole:
            baseline = self._changeset.draft.baseline(current.namespace)
            inputs = resource, current, policies, baseline, progress
            self.memory.settled[topic] = _Settled(*inputs, conditions[resource.key])

    def _plan_unclaimed(self, stream: streams.Stream) -> None:
        """Plans a topic whose Stream is gone, suspended or refused. Its policy may still change."""
        claimant = self._claimants.get((stream.namespace, stream.topic or ""), "")
        is_declared = stream.owner or stream.additional or claimant
        if not is_declared or stream.namespace in self._changeset.unseen:
            return
        name = stream.namespace, owner_of(stream).name
        resource = self._declared.active.get(name) or self._declared.frozen.get(name)
        moved = isinstance(resource, Stream) and resource.topic != stream.topic
        kept = stream if resource and not moved else convert.released(stream)
        wanted, errors, _ = self._with_policies(kept, claimant)
        outcome = self._set(stream, wanted, len(stream.log_ids))
        self._changeset.conditions |= {key: own or outcome for key, own in errors.items()}

    def _with_policies(
        self, stream: streams.Stream, claimant: str = ""
    ) -> tuple[streams.Stream, dict[Key, Condition | None], Condition | None]:
        """Returns the stream with all its policies, each one's error, and the Stream's own."""
        naming = self._policies_of.get((stream.namespace, owner_of(stream).name or claimant), ())
        resources = {each.metadata.name: each for each in naming if each.spec.additional}
        staying = {
            name: policy
            for name, policy in stream.additional.items()
            if name in resources or self._keeps_policy(stream, name, additional=True)
        }
        stream, main, error = self._with_policy(replace(stream, additional=staying), claimant)
        stream, errors = with_additional(stream, resources, self._tables)
        return (stream, errors | {main.key: error}, None) if main else (stream, errors, error)

    def _with_policy(
        self, stream: streams.Stream, claimant: str = ""
    ) -> tuple[streams.Stream, MaterializationPolicy | None, Condition | None]:
        """Returns the stream with its main policy, that policy's resource, and any error.

        `claimant` names a Stream that wants the topic but cannot be applied. If no Stream owns the
        topic, it still gets the policy that refers to that one.
        """
        owner = owner_of(stream)
        setter, kept = owner.policy, None
        resource = self._policy_winner(stream, replace(owner, name=owner.name or claimant))
        if stream.owner is None and resource is None:
            return stream, None, None
        if resource:
            wanted = _with(stream, convert.declared_policy(resource.spec), resource.metadata.name)
        elif owner.name and not stream.policy and (stream.namespace, owner.name) in self._invalid:
            wanted = _with(stream, WAITING, self._invalid[stream.namespace, owner.name])
        elif not setter or self._keeps_policy(stream, setter):
            wanted = stream
        else:
            left, kept = self._tables.withdraw(stream, setter)
            wanted = _with(stream, left, setter if left else "")
        try:
            self._tables.check(wanted)
            self._tables.claim(wanted)
        except SpecRejected as rejected:
            # The last good policy stays. With no table yet, it waits rather than fill a wrong one.
            name = owner_of(wanted).policy
            last = wanted
            if resource:
                goes_on = stream.policy or self._tables.had_table(stream)
                # Nor does the table go on without the masks that a first policy was to bring.
                goes_on = goes_on and (stream.policy or not resource.spec.transform)
                last = _with(stream, stream.policy if goes_on else WAITING, name)
            try:
                self._tables.claim(last)
            except SpecRejected:
                # Without a resource of its own, the stream tries again in every pass.
                last = _with(stream, WAITING, name or OPERATOR)
            return last, resource, rejected.condition
        return wanted, resource, kept

    def _keeps_policy(self, stream: streams.Stream, setter: str, additional: bool = False) -> bool:
        """Whether the topic keeps the policy `setter`: until that names another topic's Stream."""
        name = stream.namespace, setter
        policy = self._policies.active.get(name)
        if policy is None or policy.spec.stream_ref is None:
            return name in self._policies.frozen
        if policy.spec.additional != additional:
            return False
        named = stream.namespace, policy.spec.stream_ref.name
        resource = self._declared.active.get(named) or self._declared.frozen.get(named)
        return resource is None or resource.topic in ("", stream.topic)

    def _policy_winner(
        self, stream: streams.Stream, owner: streams.Owner
    ) -> MaterializationPolicy | None:
        naming = self._policies_of.get((stream.namespace, owner.name), ())
        claims = [policy for policy in naming if not policy.spec.additional]
        frozen = (stream.namespace, owner.policy) in self._policies.frozen
        winner = winner_among(claims, owner.policy, frozen)
        for loser in claims:
            if loser is not winner:
                name = winner.metadata.name if winner else owner.policy
                message = (
                    f"Stream {owner.name} already has MaterializationPolicy {name}; "
                    "for one more table, set additional: true"
                )
                condition = Condition.at(Reason.POLICY_CONFLICT, ("spec", "streamRef"), message)
                self._changeset.conditions[loser.key] = condition
        return winner

    def _set(self, current: streams.Stream | None, wanted: streams.Stream, count: int) -> Condition:
        if current and wanted == current and count == len(current.log_ids):
            return READY
        fields = unknown_fields.differing(current, wanted) if current else ()
        return self._changeset.propose(admin.SetStream(wanted, count, fields))

    def _explain_waiting_policies(self) -> None:
        for name, policies in self._policies_of.items():
            for policy in policies:
                if policy.key not in self._changeset.conditions:
                    self._changeset.conditions[policy.key] = _waiting(name, name in self._declared)


def erases_topic(resource: Stream) -> bool:
    """Whether deleting the Stream is to drop its topic."""
    return resource.spec.deletion_policy == "Delete" and not resource.suspended


def _with(stream: streams.Stream, policy: Policy | None, setter: str) -> streams.Stream:
    owner = replace(owner_of(stream), policy=setter)
    return replace(stream, policy=policy, owner=owner if owner.name or setter else None)


def _waiting(stream: tuple[str, str], exists: bool) -> Condition:
    reason = Reason.STREAM_NOT_READY if exists else Reason.STREAM_NOT_FOUND
    message = f"Stream {'/'.join(stream)} {'is not ready' if exists else 'does not exist'}"
    return Condition.at(reason, ("spec", "streamRef"), message)


def _details(stream: streams.Stream, progress: admin.Progress | None) -> dict[str, Any]:
    progress = progress or admin.Progress()
    records = {"appended": progress.appended, "compacted": progress.compacted}
    details: dict[str, Any] = {
        "topicName": stream.topic,
        "topicId": stream.id,
        "partitions": len(stream.log_ids),
        "records": records,
    }
    if table := progress.table:
        records["materialized"] = progress.materialized
        details["materialization"] = _table_details(table)
    if progress.additional:
        details["additionalTables"] = [
            {"policy": name, "materialized": table.materialized, **_table_details(table)}
            for name, table in progress.additional.items()
        ]
    return details


def _table_details(table: MaterializationStatus) -> dict[str, Any]:
    details: dict[str, Any] = {
        "state": table.state.value,
        "table": table.table,
        "lagSeconds": table.lag_seconds,
        "deadLetters": table.dead_letters,
        "rescued": table.rescued,
        "filtered": table.filtered,
        "message": table.message,
    }
    if table.transform_offsets:
        details["transformOffsets"] = list(table.transform_offsets)
    if table.last_commit_ms is not None:
        moment = datetime.fromtimestamp(table.last_commit_ms / 1000, UTC)
        details["lastCommitTime"] = timestamp(moment)
    return details
