"""Finds Strimzi's resources among manifests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from lakestream_operator.manifests.load import Finding, Source, read_objects
from lakestream_operator.manifests.strimzi import models
from lakestream_operator.resources import Key, Problem
from lakestream_operator.resources.parsing import FieldPath, as_stored, explain

_R = TypeVar("_R", bound=models.Resource, covariant=True)


@dataclass(frozen=True)
class Found(Generic[_R]):
    """One of Strimzi's resources, and where it was written."""

    key: Key
    resource: _R
    source: Source

    @property
    def cluster(self) -> str:
        """The name of its Kafka, or nothing if it has no label that says so."""
        if isinstance(self.resource, models.Kafka):
            return self.key.name
        return self.resource.metadata.labels.get(models.CLUSTER_LABEL, "")

    def finding(self, path: FieldPath, message: str) -> Finding:
        return self.source.finding(Problem(path, message), self.key)


@dataclass
class Loaded:
    """What the files hold of Strimzi's."""

    found: dict[Key, Found[models.Resource]] = field(default_factory=dict)
    others: list[Finding] = field(default_factory=list)  # Its kinds that have no counterpart.
    problems: list[Finding] = field(default_factory=list)


def load(paths: Iterable[Path], namespace: str) -> Loaded:
    loaded = Loaded()
    for body, source in read_objects(paths, loaded.problems):
        kind, version = str(body.get("kind")), str(body.get("apiVersion") or "")
        if not version.startswith(f"{models.GROUP}/"):
            # Other operators have these kinds too.
            if kind in ("KafkaTopic", "KafkaUser"):
                problem = Problem(
                    ("apiVersion",), f"this {kind} is left out: it is not of {models.GROUP}"
                )
                loaded.others.append(source.finding(problem))
            continue
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        key = Key(kind, str(metadata.get("namespace") or namespace), str(metadata.get("name")))
        if (model := models.KINDS.get(kind)) is None:
            if kind != "KafkaNodePool":
                problem = Problem(("kind",), "left out: only topics and users are imported")
                loaded.others.append(source.finding(problem, key))
            continue
        try:
            resource = model.model_validate(as_stored(body))
        except ValidationError as error:
            problems = [explain(model, details) for details in error.errors()]
        else:
            problems = []
            first = loaded.found.setdefault(key, Found(key, resource, source))
            if first.resource != resource:
                place = first.finding((), "")
                message = (
                    f"differs from {place.file}:{place.line}; render overlays and patches first"
                )
                problems.append(Problem(("metadata", "name"), message))
        loaded.problems += (source.finding(problem, key) for problem in problems)
    return loaded
