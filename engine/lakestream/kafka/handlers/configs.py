"""Handles DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

Topics' configs can be changed. A broker's are read-only, and show the few that tools look for.
"""

import functools
from collections.abc import Callable, Mapping

from lakestream.api import topics
from lakestream.api.errors import LakestreamError
from lakestream.api.topics import CONFIGS, InvalidTopicConfig
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES, TopicEditor, edit_each
from lakestream.kafka.handlers.topic_view import TopicView, reserved_view
from lakestream.kafka.wire import errors
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError

_TOPIC, _BROKER = 2, 4  # Resource types.
_SET_ON_TOPIC, _SET_ON_BROKER, _DEFAULT = 1, 4, 5  # Config sources.
_SET, _DELETE, _APPEND, _SUBTRACT = range(4)  # The operations of IncrementalAlterConfigs.
_TYPES = {"boolean": 1, "string": 2, "int": 3, "long": 5, "double": 6, "list": 7}
_RESOURCE_BYTES = 2000  # In a typical response.
_INERT = "Accepted, and without effect: there are no disks and no replicas."

_Alteration = Callable[[Mapping[str, str], list[Message]], dict[str, str]]  # Gives the new config.


def config_values(entries: list[Message]) -> dict[str, str]:
    for entry in entries:
        if entry.value is None:
            raise InvalidTopicConfig(f"topic config {entry.name[:80]!r} has no value")
    return {entry.name: entry.value for entry in entries}


def topic_configs(
    config: Mapping[str, str], *, creation: bool = False, synonyms: bool = False, docs: bool = False
) -> list[Response]:
    """Describes every topic config. CreateTopics has fewer fields for it than DescribeConfigs."""
    form = creation, synonyms, docs
    return [
        _entry(name, config[name], *form) if name in config else _default_entry(name, None, *form)
        for name in CONFIGS
    ]


def _entry(name: str, value: str | None, creation: bool, synonyms: bool, docs: bool) -> Response:
    known = CONFIGS[name]
    sources = [] if value is None else [(value, _SET_ON_TOPIC)]
    sources.append((known.default, _DEFAULT))
    effective, source = sources[0]
    entry = {"name": name, "value": effective, "config_source": source}
    if creation:
        return entry
    return entry | {
        "synonyms": [{"name": name, "value": v, "source": s} for v, s in sources if synonyms],
        "config_type": _TYPES[known.rule.kind],
        "documentation": _INERT if docs and known.inert else None,
    }


_default_entry = functools.cache(_entry)


def _size(entry: Response) -> int:
    """Estimates the bytes that an entry takes in a response."""
    text = len(entry["name"]) + len(entry["value"]) + 8
    return text * (1 + len(entry.get("synonyms", ()))) + len(entry["documentation"] or "")


async def describe(context: Context, request: Message, version: int) -> Response:
    view = await reserved_view(context, lambda _: _RESOURCE_BYTES * len(request.resources))
    results, left = [], context.broker.limits.listing_bytes
    synonyms, docs = request.include_synonyms, request.include_documentation
    seen: set[tuple[int, str]] = set()
    for position, resource in enumerate(request.resources):
        result = {"resource_type": resource.resource_type, "resource_name": resource.resource_name}
        try:
            if position >= MAX_CHANGES or left < 0:
                message = "the answer is full: ask for fewer resources"
                raise KafkaError(Code.INVALID_REQUEST, message)
            if (key := (resource.resource_type, resource.resource_name)) in seen:
                raise errors.NamedTwice
            seen.add(key)
            if resource.resource_type == _TOPIC:
                config = view.stream(resource.resource_name).config
                entries = topic_configs(config, synonyms=synonyms, docs=docs)
            elif resource.resource_type == _BROKER:
                entries = _broker_configs(context, view, resource.resource_name)
            else:
                raise KafkaError(Code.INVALID_REQUEST, "only topics and brokers have configs")
        except errors.StaleCatalog as error:
            raise errors.Disconnect(str(error)) from None  # No client retries an error code here.
        except LakestreamError as error:
            results.append(result | errors.failure(error))
            continue
        if asked := set(resource.configuration_keys or ()):
            entries = [entry for entry in entries if entry["name"] in asked]
        left -= sum(map(_size, entries))
        results.append(result | {"error_message": None, "configs": entries})
    return {"results": results}


def _broker_configs(context: Context, view: TopicView, name: str) -> list[Response]:
    if not name:  # The cluster's dynamic defaults.
        return []
    node = next((node for node in context.client.all_nodes() if str(node.id) == name), None)
    if node is None:
        raise KafkaError(Code.INVALID_REQUEST, f"{name[:80]!r} is not the id of a live broker")
    settings, limits = view.catalog.settings, context.broker.limits
    listener = context.client.listener.name.upper()
    configs = (
        ("advertised.listeners", f"{listener}://{node.host}:{node.port}", "string"),
        ("auto.create.topics.enable", str(settings.auto_create_topics).lower(), "boolean"),
        ("broker.id", name, "int"),
        ("connections.max.idle.ms", int(limits.idle_seconds * 1000), "long"),
        ("default.replication.factor", 1, "int"),
        ("delete.topic.enable", "true", "boolean"),
        ("fetch.max.bytes", limits.fetch_bytes, "int"),
        ("log.cleanup.policy", CONFIGS["cleanup.policy"].default, "list"),
        ("log.retention.bytes", CONFIGS["retention.bytes"].default, "long"),
        ("log.retention.ms", CONFIGS["retention.ms"].default, "long"),
        ("max.connections", limits.connections, "int"),
        ("message.max.bytes", CONFIGS["max.message.bytes"].default, "int"),
        ("num.partitions", settings.default_partitions, "int"),
        ("socket.request.max.bytes", limits.produce_request_bytes, "int"),
    )
    fixed = {"read_only": True, "config_source": _SET_ON_BROKER, "documentation": None}
    return [
        {"name": key, "value": str(value), "config_type": _TYPES[kind], **fixed}
        for key, value, kind in configs
    ]


async def alter(context: Context, request: Message, version: int) -> Response:
    return await _alter(context, request, lambda _, entries: config_values(entries))


async def incremental_alter(context: Context, request: Message, version: int) -> Response:
    return await _alter(context, request, _amended)


async def _alter(context: Context, request: Message, new_config: _Alteration) -> Response:
    def change(editor: TopicEditor, resource: Message) -> Response:
        if resource.resource_type != _TOPIC:
            message = "only topics are configured through Kafka; see the LakestreamCluster"
            raise KafkaError(Code.INVALID_REQUEST, message)
        stream = editor.view.stream(resource.resource_name)
        if len({entry.name for entry in resource.configs}) < len(resource.configs):
            raise KafkaError(Code.INVALID_REQUEST, "the request names a config more than once")
        editor.configure(stream, new_config(stream.config, resource.configs))
        return {}

    keys = [(each.resource_type, each.resource_name) for each in request.resources]
    # The Java 3 client retries no error code here, so an outage closes the connection.
    outcomes = await edit_each(
        context, request.resources, keys, change, request.validate_only, outage=None
    )
    responses = [
        {"resource_type": kind, "resource_name": name, **outcome}
        for (kind, name), outcome in outcomes.items()
    ]
    return {"responses": responses}


def _amended(current: Mapping[str, str], entries: list[Message]) -> dict[str, str]:
    config = dict(current)
    for entry in entries:
        name, operation = entry.name, entry.config_operation
        known = topics.known_config(name)
        if operation == _DELETE:
            config.pop(name, None)
        elif operation == _SET:
            config |= config_values([entry])
        elif operation not in (_APPEND, _SUBTRACT):
            raise KafkaError(Code.INVALID_REQUEST, f"{operation} is not a config operation")
        elif known.rule.kind != "list":
            raise InvalidTopicConfig(f"{name} is not a list")
        else:
            items = topics.list_items(config.get(name, known.default))
            given = topics.list_items(config_values([entry])[name])
            kept = [item for item in items if item not in given]
            config[name] = ",".join(dict.fromkeys(items + given) if operation == _APPEND else kept)
    return config
