"""Tells each broker pod the zone of its node, which the pod itself cannot read."""

import asyncio
import logging

from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.plan.workloads.naming import COMPONENT, Body
from lakestream_operator.plan.workloads.pods import ZONE, ZONE_LABEL
from lakestream_operator.resources import Key

logger = logging.getLogger(__name__)


class Zones:
    """Has its own queue: a starting pod waits for the answer, and a pass may take long."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._waiting: asyncio.Queue[Key] = asyncio.Queue()

    def notice(self, key: Key, metadata: Body) -> None:
        is_broker = metadata.get("labels", {}).get(COMPONENT) == "broker"
        if is_broker and ZONE not in metadata.get("annotations", {}):
            self._waiting.put_nowait(key)

    async def run(self) -> None:
        while True:
            key = await self._waiting.get()
            try:
                await self._tell(key)
            except KubeError as error:
                logger.warning("cannot tell %s its zone: %s", key, error)
                if error.status not in (403, 404):
                    asyncio.get_running_loop().call_later(1, self._waiting.put_nowait, key)

    async def _tell(self, key: Key) -> None:
        pod = await self._kube.get(key)
        if not pod or ZONE in pod["metadata"].get("annotations", {}):
            return
        if node := pod["spec"].get("nodeName"):
            zone = pod["metadata"]["labels"].get(ZONE_LABEL) or await self._zone_of(node)
            patch = {"uid": pod["metadata"]["uid"], "annotations": {ZONE: zone}}
            await self._kube.merge(key, {"metadata": patch})

    async def _zone_of(self, name: str) -> str:
        try:
            node = await self._kube.get(Key("Node", "", name))
        except KubeError as error:
            if error.status != 403:
                raise
            return ""  # installed without the right to read nodes
        return str(node["metadata"].get("labels", {}).get(ZONE_LABEL, "")) if node else ""
