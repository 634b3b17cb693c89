"""Makes the manifests of an import, and the list of what they leave out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lakestream.cli.failure import Failure
from lakestream_operator.kube.objects import Body
from lakestream_operator.manifests.load import Finding
from lakestream_operator.manifests.strimzi import models, topics
from lakestream_operator.manifests.strimzi.acls import Pattern
from lakestream_operator.manifests.strimzi.load import Found, Loaded, load
from lakestream_operator.manifests.strimzi.models import Kafka, KafkaTopic, KafkaUser, Note
from lakestream_operator.manifests.strimzi.users import user_spec
from lakestream_operator.plan.dry_run import dry_run
from lakestream_operator.plan.workloads.naming import without_empty
from lakestream_operator.resources import API_VERSION, parse
from lakestream_operator.resources.base import ClusterRef

# A tool that found its own marks on a new object would take it for one of its own, and prune it.
_TOOLS_MARKS = re.compile(
    r"([^/]*\.)?(strimzi\.io|helm\.sh|argoproj\.io|fluxcd\.io|kubectl\.kubernetes\.io"
    r"|applyset\.kubernetes\.io|config\.k8s\.io|k14s\.io|gke\.io|cattle\.io|tanka\.dev)/.*"
    r"|app\.kubernetes\.io/(instance|managed-by)"
)
_UNREAD = {
    "replicas": "not needed: the object store and the database keep the copies",
    "quotas": "left out: a user has no quotas",
    "template": "left out: the Secret for applications takes no template",
}

_Member = Found[models.Resource]


@dataclass
class Imported:
    """The result of an import. With any `problems`, there are no `resources`."""

    resources: list[Body] = field(default_factory=list)
    left_out: list[Finding] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)


def import_strimzi(
    paths: Sequence[Path], namespace: str | None, target: ClusterRef | None, only: str | None
) -> Imported:
    """`target` defaults to a cluster of the Kafka's name. `only` chooses one Kafka by its name."""
    loaded = load(paths, namespace or "default")
    if loaded.problems:
        return Imported(problems=loaded.problems)
    chosen = [found for found in _labelled(loaded) if only in (None, found.cluster)]
    members = [found for found in chosen if not isinstance(found.resource, Kafka)]
    if not members:
        of = f" of Kafka {only}" if only else ""
        raise Failure(f"found no KafkaTopic or KafkaUser{of} in {', '.join(map(str, paths))}")
    # In one cluster, the rules of one Kafka's users would reach another's topics.
    names = sorted({found.cluster for found in members} - {""})
    if len(names) > 1:
        raise Failure(f"the files are of the Kafkas {', '.join(names)}; choose one with --kafka")
    # Strimzi watches one namespace for a Kafka's topics and one for its users.
    for kind in (KafkaTopic, KafkaUser):
        spaces = sorted({f.key.namespace for f in members if isinstance(f.resource, kind)})
        if len(spaces) > 1:
            where = f"the {kind.__name__}s are in the namespaces {', '.join(spaces)}"
            raise Failure(f"{where}, and may be of different Kafkas; import each by itself")
    if not (target or names):
        raise Failure(f"no resource has the label {models.CLUSTER_LABEL}; give --cluster")
    kafkas = [f for f in chosen if isinstance(f.resource, Kafka) and names in ([], [f.cluster])]
    if len(kafkas) > 1:
        raise Failure(f"the files hold {kafkas[0].key} and {kafkas[1].key}; import each by itself")
    conversion = _Conversion(next(iter(kafkas), None), namespace)
    conversion.run(members, target or ClusterRef.model_construct(name=names[0]))
    result = conversion.result
    result.left_out = sorted([*loaded.others, *result.left_out], key=lambda f: (f.file, f.line))
    return Imported(problems=result.problems) if result.problems else result


def _labelled(loaded: Loaded) -> list[_Member]:
    """Strimzi ignores what has no cluster label. If none has one, a deployment tool adds it."""
    everything = list(loaded.found.values())
    if not any(f.cluster for f in everything if not isinstance(f.resource, Kafka)):
        return everything
    message = f"the resource is left out: without {models.CLUSTER_LABEL}, Strimzi ignores it"
    loaded.others += (
        f.finding(("metadata", "labels"), message) for f in everything if not f.cluster
    )
    return [found for found in everything if found.cluster]


class _Conversion:
    """Converts the resources of one Kafka."""

    def __init__(self, kafka: _Member | None, namespace: str | None) -> None:
        self.result, self._namespace = Imported(), namespace
        self._kafka: Kafka | None = None
        self._defaults: dict[str, str] = {}
        if kafka and isinstance(kafka.resource, Kafka):
            self._kafka = kafka.resource
            self._defaults = topics.broker_defaults(self._kafka, self._note(kafka))
            if self._kafka.spec.kafka.authorization.super_users:
                path = ("spec", "kafka", "authorization", "superUsers")
                self._note(kafka)(path, "left out: a user has only the rights of its own ACLs")

    def run(self, members: list[_Member], target: ClusterRef) -> None:
        specs: list[tuple[_Member, Body]] = []
        in_force = [found for found in members if self._is_in_force(found)]
        names = [
            f.resource.topic
            for f in members
            if isinstance(f.resource, KafkaTopic) and not topics.is_internal(f.resource)
        ]
        for found in in_force:
            resource, note = found.resource, self._note(found)
            if isinstance(resource, KafkaTopic):
                spec = topics.stream_spec(resource, self._kafka, self._defaults, note)
            else:
                assert isinstance(resource, KafkaUser)
                spec = user_spec(resource, self._kafka, names, note)
            for path in models.unread_fields(resource):
                note(path, _UNREAD.get(str(path[-1]), "left out: nothing corresponds to it"))
            specs.append((found, spec))
        _add_grants(specs)
        self._note_foreign_groups(specs)
        if target.namespace is None and len({found.key.namespace for found in in_force}) > 1:
            raise Failure("the resources are in several namespaces; give --cluster NAMESPACE/NAME")
        reference = target.model_dump(exclude_none=True)
        bodies = [self._body(found, {"clusterRef": reference, **spec}) for found, spec in specs]
        self._validate(in_force, bodies)
        self.result.resources = bodies

    def _note(self, found: _Member) -> Note:
        return lambda path, message: self.result.left_out.append(found.finding(path, message))

    def _note_foreign_groups(self, specs: Sequence[tuple[_Member, Body]]) -> None:
        """A mirror gives groups to the namespace of the topics, and no grant opens a group."""
        home = next((f.key.namespace for f, _ in specs if isinstance(f.resource, KafkaTopic)), None)
        for found, spec in specs:
            uses_groups = any("group" in rule for rule in spec.get("access", ()))
            if uses_groups and home not in (None, found.key.namespace):
                message = (
                    "the user cannot join the groups that a mirror copies with the topics;"
                    f" move it and its password's Secret to {home}"
                )
                self._note(found)(("metadata", "namespace"), message)

    def _is_in_force(self, found: _Member) -> bool:
        """Leaves out a resource whose spec may not be what its topic or user really has."""
        resource, note = found.resource, self._note(found)
        annotations = resource.metadata.annotations
        states = {(each.type, each.status.lower()) for each in resource.status.conditions}
        unapplied = "so its spec may not be in force"
        if isinstance(resource, KafkaTopic) and topics.is_internal(resource):
            note((), f"not needed: {resource.topic} is internal to Kafka or Strimzi")
        elif resource.metadata.deletion_timestamp:
            note(("metadata", "deletionTimestamp"), "the resource is left out: it is being deleted")
        elif annotations.get("strimzi.io/managed", "").lower() == "false":
            note(
                ("metadata", "annotations"),
                f"the resource is left out: it is not managed, {unapplied}",
            )
        elif annotations.get("strimzi.io/pause-reconciliation", "").lower() == "true":
            note(
                ("metadata", "annotations"), f"the resource is left out: it is paused, {unapplied}"
            )
        elif states & {("Ready", "false"), ("NotReady", "true")}:
            note(
                ("status", "conditions"), f"the resource is left out: it is not ready, {unapplied}"
            )
        elif resource.metadata.generation not in (None, resource.status.observed_generation):
            note(
                ("metadata", "generation"),
                f"the resource is left out: Strimzi has not taken it up yet, {unapplied}",
            )
        else:
            return True
        return False

    def _body(self, found: _Member, spec: Body) -> Body:
        given = found.resource.metadata
        metadata: dict[str, Any] = {
            "name": given.name,
            "namespace": given.namespace or self._namespace,
        }
        for name, marks in (("labels", given.labels), ("annotations", given.annotations)):
            metadata[name] = {k: v for k, v in marks.items() if not _TOOLS_MARKS.fullmatch(k)}
        return {
            "apiVersion": API_VERSION,
            "kind": "Stream" if isinstance(found.resource, KafkaTopic) else "StreamUser",
            "metadata": without_empty(metadata),
            "spec": without_empty(spec),
        }

    def _validate(self, members: list[_Member], bodies: list[Body]) -> None:
        """Reports what `validate` would, such as two claims on a topic, at the original."""
        parsed = list(map(parse, bodies))
        conditions = dry_run(parsed).problems
        for found, resource in zip(members, parsed, strict=True):
            if condition := conditions.get(resource.key):
                path = condition.problems[0].path if condition.problems else ()
                message = condition.problems[0].message if condition.problems else condition.message
                self.result.problems.append(found.finding(path, message))


def _add_grants(specs: Sequence[tuple[_Member, Body]]) -> None:
    """Opens each Stream to other namespaces, as far as their users' rules name its topic."""
    wanted: dict[Pattern, set[tuple[str, str]]] = defaultdict(set)
    for found, spec in specs:
        for rule in spec.get("access", ()):
            if text := rule.get("topic"):
                pattern = Pattern("topic", text.removesuffix("*"), text.endswith("*"))
                wanted[pattern] |= {(found.key.namespace, name) for name in rule["operations"]}
    for found, spec in specs:
        if isinstance(found.resource, KafkaTopic):
            grants: dict[str, list[str]] = defaultdict(list)
            covering = Pattern("topic", found.resource.topic, False).covering()
            for namespace, name in sorted(set().union(*(wanted.get(p, ()) for p in covering))):
                if namespace != found.key.namespace:
                    grants[namespace].append(name)
            spec["grants"] = [{"namespace": n, "operations": names} for n, names in grants.items()]
