"""Small resources, as kubectl would send them. They refer to cluster `demo` in `data`."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
HOME = "data"


def body(kind, name, namespace, spec, metadata=None):
    if kind != "LakestreamCluster":
        spec = {"clusterRef": {"name": "demo", "namespace": HOME}, **spec}
    return {
        "apiVersion": "lakestream.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace, **(metadata or {})},
        "spec": spec,
    }


def cluster(name="demo", **spec):
    return body("LakestreamCluster", name, HOME, spec)


def stream(name="orders", namespace=HOME, metadata=None, **spec):
    return body("Stream", name, namespace, spec, metadata)


def catalog(name="lake", namespace=HOME, **spec):
    return body("TableCatalog", name, namespace, {"type": "ICEBERG", **spec})


def baseline(name="tables", namespace=HOME, metadata=None, **spec):
    return body("MaterializationPolicy", name, namespace, {"catalogRef": "lake", **spec}, metadata)


def policy(name="orders", namespace=HOME, of=None, **spec):
    return body(
        "MaterializationPolicy", name, namespace, {"streamRef": {"name": of or name}, **spec}
    )


def user(name="app", namespace=HOME, **spec):
    return body("StreamUser", name, namespace, spec)


def mirror(name="old", namespace=HOME, source=None, **spec):
    source = {"bootstrapServers": "127.0.0.1:1", **(source or {})}
    return body("StreamMirror", name, namespace, {"source": source, **spec})


def secret(name, namespace=HOME, **values):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}


def as_yaml(*bodies):
    return yaml.safe_dump_all(bodies, sort_keys=False)
