"""Objects as an API server holds them, for the operator's tests."""

import base64

from tests.support.manifests import HOME

STORES = {
    "objectStore": {"url": "s3://lake/demo", "credentialsSecretRef": {"name": "s3"}},
    "metadataStore": {"urlSecretRef": {"name": "db", "key": "uri"}},
}
SECURE = {"tls": {}, "authentication": "SCRAM-SHA-512"}


def stored_secret(name, namespace=HOME, /, **values):
    raw = {key: v.encode() if isinstance(v, str) else v for key, v in values.items()}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": namespace},
        "data": {key: base64.b64encode(value).decode() for key, value in raw.items()},
    }


def store_secrets():
    """What `STORES` refers to."""
    return [
        stored_secret("s3", AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="marker-s3"),
        stored_secret("db", uri="postgresql://app:marker-db@db/app", other="unused"),
    ]


def ready_condition(body):
    """The Ready condition, if it describes the current generation."""
    status = body.get("status", {})
    if status.get("observedGeneration") != body["metadata"]["generation"]:
        return {}
    return next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), {})
