"""Kafka messages with every field filled in, and kio as a second opinion on their bytes."""

import io

from kio.index import UnknownEntity
from kio.serial import entity_writer

from lakestream.kafka.handlers import apis
from lakestream.kafka.wire import definitions

VERSIONS = [
    (api, version) for api in apis.APIS for version in range(api.min_version, api.max_version + 1)
]


def sample(rng, name, version, choices=None):
    """`choices` maps a type or a field's name to the values that it may take."""

    def value(field):
        if options := (choices or {}).get(field.name) or (choices or {}).get(field.kind):
            return rng.choice(options)
        if field.fields:
            return struct(field.fields)
        if field.kind == "string":
            return "".join(rng.choices("abé", k=rng.choice([1, 5, 130])))
        if field.kind in ("bytes", "records", "uuid"):
            return rng.randbytes(16 if field.kind == "uuid" else rng.choice([1, 200]))
        if field.kind == "bool":
            return rng.random() < 0.5
        # Whole seconds, since kio reads some of these as times.
        return rng.randrange(1, 10**6) * 1000 if field.kind == "int64" else rng.randrange(1, 100)

    def struct(fields):
        return {
            field.name: [value(field), value(field)] if field.is_array else value(field)
            for field in fields
            if version in field.versions and field.tag is None
        }

    return struct(definitions.load(name).fields)


def as_dict(message, like):
    """The fields of a decoded message that `like` has."""
    if isinstance(like, dict):
        return {name: as_dict(getattr(message, name), each) for name, each in like.items()}
    if isinstance(like, list):
        return [as_dict(item, each) for item, each in zip(message, like, strict=True)]
    return message


def kio_schema(load, api, version):
    try:
        return load(api.key, version)
    except UnknownEntity:
        return None


def kio_bytes(entity):
    out = io.BytesIO()
    entity_writer(type(entity))(out, entity)
    return out.getvalue()
