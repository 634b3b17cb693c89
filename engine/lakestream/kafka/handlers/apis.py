"""Every API that the broker serves. What is not here is not advertised."""

from lakestream.kafka import login
from lakestream.kafka.context import Context
from lakestream.kafka.handlers import configs, fetch, groups, partitions, produce, topics
from lakestream.kafka.handlers import metadata as cluster
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.wire.codec import Message, Reply
from lakestream.kafka.wire.errors import Code


async def _api_versions(context: Context, request: Message, version: int) -> Reply:
    return {"api_keys": _ADVERTISED}


async def _newer_api_versions(context: Context, request: Message, version: int) -> Reply:
    return {"error_code": Code.UNSUPPORTED_VERSION, "api_keys": _ADVERTISED}


async def _consumer_group_heartbeat(context: Context, request: Message, version: int) -> Reply:
    """Advertised only to be refused: without it, librdkafka waits for ever and says nothing."""
    return {
        "error_code": Code.UNSUPPORTED_VERSION,
        "error_message": "group.protocol=consumer is not supported; use group.protocol=classic",
    }


_REFUSALS = (
    ApiSpec("ConsumerGroupHeartbeat", 0, 1, _consumer_group_heartbeat, RequiredAcl.REFUSED),
)
API_VERSIONS = ApiSpec("ApiVersions", 0, 4, _api_versions, RequiredAcl.OPEN, before_login=True)
# A version above ours is answered in version 0, from which the client learns what to send.
NEWER_API_VERSIONS = ApiSpec(
    "ApiVersions", 0, 0, _newer_api_versions, RequiredAcl.OPEN, before_login=True
)
PRODUCE = produce.PRODUCE

_MODULES = (login, cluster, configs, fetch, groups, partitions, produce, topics)
APIS: tuple[ApiSpec, ...] = tuple(
    sorted(
        (API_VERSIONS, *_REFUSALS, *(api for module in _MODULES for api in module.APIS)),
        key=lambda api: api.key,
    )
)
BY_KEY = {api.key: api for api in APIS}

_ADVERTISED = [
    {"api_key": api.key, "min_version": api.min_version, "max_version": api.max_version}
    for api in APIS
]
