"""Generates crds/, the chart's copy and the resources' page from the models: `make crds`."""

from pathlib import Path

import yaml
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from lakestream_operator.codegen.reference import Schema, reference
from lakestream_operator.resources.base import GROUP, VERSION, Column, Model, Resource, Rule
from lakestream_operator.resources.cluster import DEFAULT_BROKERS, LakestreamCluster
from lakestream_operator.resources.parsing import KINDS

# The chart has a copy and not a link, since Flux leaves links out of a GitRepository's artifact.
_FOLDERS = ("crds", "charts/lakestream-operator/files/crds")
_READY = '.status.conditions[?(@.type=="Ready")]'
_LAST_COLUMNS = (
    Column("Ready", f"{_READY}.status"),
    Column("Reason", f"{_READY}.reason"),
    Column("Message", f"{_READY}.message", wide=True),
    Column("Age", ".metadata.creationTimestamp", "date"),
)


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path in the repository."""
    schemas = {model: _object_schema(model) for model in KINDS.values()}
    files = {"docs/reference/resources.md": reference(schemas)}
    for model in KINDS.values():
        text = yaml.safe_dump(definition(model), sort_keys=False, width=100)
        text = f"# Generated from the models by `make crds`.\n{text}"
        files |= {f"{folder}/{model.plural}.yaml": text for folder in _FOLDERS}
    return files


def definition(model: type[Resource]) -> Schema:
    """The CustomResourceDefinition of one kind."""
    subresources: Schema = {"status": {}}
    if model is LakestreamCluster:
        subresources["scale"] = {
            "specReplicasPath": ".spec.broker.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path}
        | ({"priority": 1} if column.wide else {})
        for column in (*model.columns, *_LAST_COLUMNS)
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{model.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "names": {
                "kind": model.kind,
                "listKind": f"{model.kind}List",
                "plural": model.plural,
                "singular": model.kind.lower(),
                "shortNames": [model.short_name],
                "categories": ["lakestream"],
            },
            "scope": "Namespaced",
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": subresources,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": _object_schema(model)},
                }
            ],
        },
    }


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        generated = super().model_schema(schema)
        if rules := schema["cls"].rules:
            generated["x-kubernetes-validations"] = [_validation(rule) for rule in rules]
        return generated

    def nullable_schema(self, schema: core_schema.NullableSchema) -> Schema:
        return self.generate_inner(schema["schema"])  # The API server drops nulls.

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Schema:
        return self.generate_inner(schema["schema"])  # A CRD's default would be stored for ever.


def _validation(rule: Rule) -> Schema:
    placed = rule.field and not rule.field.startswith("metadata.")
    path = {"fieldPath": f".{rule.field}"} if placed else {}
    return {"rule": rule.cel, "message": rule.message, **path}


def _structural(model: type[Model]) -> Schema:
    """A model's JSON schema as Kubernetes takes it: no references, titles or closed objects."""
    whole = model.model_json_schema(schema_generator=_WithRules)

    def inline(node: Schema) -> Schema:
        if "$ref" in node:
            node = whole["$defs"][node["$ref"].rpartition("/")[2]] | node
        result: Schema = {}
        if "description" in node:
            result["description"] = " ".join(node["description"].split())
        for key, value in node.items():
            if key == "properties":
                result[key] = {name: inline(field) for name, field in value.items()}
            elif key in ("items", "additionalProperties") and value:
                result[key] = inline(value)
            elif key not in ("$ref", "$defs", "title", "description", "additionalProperties"):
                result[key] = value
        if result.get("maximum", 0) > 2**53:  # A CRD's bounds are doubles; int64 limits it anyway.
            del result["maximum"]
        return result

    return inline(whole)


def _object_schema(model: type[Resource]) -> Schema:
    schema = _structural(model)
    spec, status = schema["properties"]["spec"], _structural(model.status_model)
    # Until the operator has seen a resource, kstatus must not take it for current.
    status["default"] = {"observedGeneration": -1}
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    schema["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": spec,
        "status": status,
    }
    schema["required"].remove("metadata")
    if model is LakestreamCluster:
        # /scale, and so an HPA, fails on an object that stores no count.
        del schema["required"]
        spec["default"] = {"broker": {"replicas": DEFAULT_BROKERS}}
        spec["properties"]["broker"]["default"] = {"replicas": DEFAULT_BROKERS}
        spec["properties"]["broker"]["properties"]["replicas"]["default"] = DEFAULT_BROKERS
    return schema


if __name__ == "__main__":
    for name, content in generated_files().items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
