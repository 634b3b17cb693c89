"""Handles DescribeConfigs, AlterConfigs, IncrementalAlterConfigs and ListConfigResources.

Topics' and groups' configs can be changed. A broker's are read-only, and show the few that tools
look for. Subscriptions to client metrics have none.
"""

import functools
import logging
from collections.abc import Callable, Mapping

from lakestream.api import topics
from lakestream.api.errors import LakestreamError
from lakestream.api.topics import CONFIGS, InvalidTopicConfig
from lakestream.kafka.context import Context
from lakestream.kafka.handlers.catalog_edits import MAX_CHANGES, TopicEditor, edit_each
from lakestream.kafka.handlers.groups import configs as group_configs
from lakestream.kafka.handlers.topic_view import TopicView, reserved_view
from lakestream.kafka.routing import Node, by_zone
from lakestream.kafka.wire import errors
from lakestream.kafka.wire.codec import LazyArray, Message, Response
from lakestream.kafka.wire.errors import Code, KafkaError

_RESOURCE_TYPES = _TOPIC, _BROKER, _BROKER_LOGGER, _CLIENT_METRICS, _GROUP = 2, 4, 8, 16, 32
_SET_ON_TOPIC, _SET_ON_BROKER, _DEFAULT, _SET_ON_LOGGER = 1, 4, 5, 6  # Config sources.
_SET, _DELETE, _APPEND, _SUBTRACT = range(4)  # The operations of IncrementalAlterConfigs.
_TYPES = {"boolean": 1, "string": 2, "int": 3, "long": 5, "double": 6, "list": 7}
_RESOURCE_BYTES = 2000  # In a typical response.
_NAME_BYTES = 300  # What Python spends on a listed resource.
_INERT = "Accepted, and without effect: there are no disks, no copies and no share groups."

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
                topics.check_topic_name(resource.resource_name)
                config = view.stream(resource.resource_name).config
                entries = topic_configs(config, synonyms=synonyms, docs=docs)
            elif resource.resource_type == _BROKER:
                entries = _broker_configs(context, view, resource.resource_name)
            elif resource.resource_type == _GROUP:
                entries = await group_configs.describe(context, resource.resource_name, synonyms)
            else:
                entries = _other_configs(context, resource.resource_type, resource.resource_name)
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


def _node(context: Context, name: str) -> Node:
    node = next((node for node in context.client.all_nodes() if str(node.id) == name), None)
    if node is None:
        raise KafkaError(Code.INVALID_REQUEST, f"{name[:80]!r} is not the id of a live broker")
    return node


def _other_configs(context: Context, resource_type: int, name: str) -> list[Response]:
    if resource_type == _BROKER_LOGGER:
        _node(context, name)
        level = logging.getLevelName(logging.getLogger().level).replace("WARNING", "WARN")
        fixed = {"read_only": True, "config_source": _SET_ON_LOGGER, "documentation": None}
        return [{"name": "root", "value": level, **fixed}]
    if resource_type not in _RESOURCE_TYPES:
        raise KafkaError(Code.INVALID_REQUEST, f"{resource_type} is not a type of resource")
    if not name:
        raise KafkaError(Code.INVALID_REQUEST, "the resource has no name")
    return []


def _broker_configs(context: Context, view: TopicView, name: str) -> list[Response]:
    if not name:  # The cluster's dynamic defaults.
        return []
    node = _node(context, name)
    settings, limits = view.catalog.settings, context.broker.limits
    listener = context.client.listener.name.upper()
    configs = (
        ("advertised.listeners", f"{listener}://{node.host}:{node.port}", "string"),
        ("auto.create.topics.enable", str(settings.auto_create_topics).lower(), "boolean"),
        ("broker.id", name, "int"),
        ("connections.max.idle.ms", int(limits.idle_seconds * 1000), "long"),
        ("default.replication.factor", len(by_zone(context.client.all_nodes())), "int"),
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


async def list_resources(context: Context, request: Message, version: int) -> Response:
    # v0 lists only the subscriptions to client metrics (KIP-1142).
    wanted = set(request.resource_types or _RESOURCE_TYPES) if version else {_CLIENT_METRICS}
    if not wanted.issubset(_RESOURCE_TYPES):
        return {"error_code": Code.UNSUPPORTED_VERSION}
    nodes = context.client.all_nodes()
    found = [(kind, str(node.id)) for kind in wanted & {_BROKER, _BROKER_LOGGER} for node in nodes]
    if _GROUP in wanted:
        found += [(_GROUP, name) for name in await group_configs.configured(context)]
    if _TOPIC in wanted:
        view = await reserved_view(context, lambda view: _NAME_BYTES * len(view.catalog.topics))
        found += ((_TOPIC, stream.topic or "") for stream in view.visible())
    listed = LazyArray(found, lambda each: {"resource_type": each[0], "resource_name": each[1]})
    return {"config_resources": listed}


async def alter(context: Context, request: Message, version: int) -> Response:
    return await _alter(context, request, lambda _, entries: {e.name: _value(e) for e in entries})


async def incremental_alter(context: Context, request: Message, version: int) -> Response:
    return await _alter(context, request, _amended)


async def _alter(context: Context, request: Message, new_config: _Alteration) -> Response:
    def change(editor: TopicEditor, resource: Message) -> Response:
        if resource.resource_type != _TOPIC:
            message = (
                "only topics and groups are configured through Kafka; see the LakestreamCluster"
            )
            raise KafkaError(Code.INVALID_REQUEST, message)
        if not resource.resource_name:
            raise KafkaError(Code.INVALID_REQUEST, "the resource has no name")
        topics.check_topic_name(resource.resource_name)
        stream = editor.view.stream(resource.resource_name)
        if len({entry.name for entry in resource.configs}) < len(resource.configs):
            raise KafkaError(Code.INVALID_REQUEST, "the request names a config more than once")
        editor.configure(stream, new_config(stream.config, resource.configs))
        return {}

    groups, others, validate_only = [], request.resources, request.validate_only
    if len(others) <= MAX_CHANGES:  # Otherwise `edit_each` refuses them all.
        groups = [each for each in others if each.resource_type == _GROUP]
        others = [each for each in others if each.resource_type != _GROUP]
    keys = [(each.resource_type, each.resource_name) for each in others]
    # The Java 3 client retries no error code here, so an outage closes the connection.
    outcomes = await edit_each(context, others, keys, change, validate_only, outage=None)
    altered = await group_configs.alter_each(context, groups, new_config is _amended, validate_only)
    outcomes |= {(_GROUP, name): outcome for name, outcome in altered.items()}
    responses = [
        {"resource_type": kind, "resource_name": name, **outcome}
        for (kind, name), outcome in outcomes.items()
    ]
    return {"responses": responses}


def _value(entry: Message) -> str:
    if entry.value is None:
        raise KafkaError(Code.INVALID_REQUEST, f"topic config {entry.name[:80]!r} has no value")
    return str(entry.value)


def _amended(current: Mapping[str, str], entries: list[Message]) -> dict[str, str]:
    config = dict(current)
    for entry in entries:
        name, operation = entry.name, entry.config_operation
        if operation == _DELETE:  # Of any name: MirrorMaker deletes each default of its source.
            config.pop(name, None)
        elif operation == _SET:
            config[name] = _value(entry)
        elif operation not in (_APPEND, _SUBTRACT):
            raise KafkaError(Code.INVALID_REQUEST, f"{operation} is not a config operation")
        elif (known := topics.known_config(name)).rule.kind != "list":
            raise InvalidTopicConfig(f"{name} is not a list")
        else:
            items = topics.list_items(config.get(name, known.default))
            given = topics.list_items(_value(entry))
            kept = [item for item in items if item not in given]
            config[name] = ",".join(dict.fromkeys(items + given) if operation == _APPEND else kept)
    return config
