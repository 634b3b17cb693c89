"""Annotates broker pods and volumes, on queues of their own that never wait for a pass."""

import asyncio
import logging

from lakestream.runtime.backoff import Backoff
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.plan.workloads.naming import COMPONENT, MANAGED_BY, NEVER_PRUNED
from lakestream_operator.plan.workloads.pods import ZONE, ZONE_LABEL
from lakestream_operator.resources import Key

logger = logging.getLogger(__name__)

VOLUME = "PersistentVolumeClaim"
_ZONE_RETRY = Backoff(1, factor=1)
_VOLUME_RETRY = Backoff(10, factor=1)


class Annotator:
    """Works through two queues. An item that fails waits for its retry outside its queue."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._pods: asyncio.Queue[Key] = asyncio.Queue()
        self._namespaces: asyncio.Queue[str] = asyncio.Queue()

    def pod_changed(self, key: Key, metadata: Body) -> None:
        is_broker = metadata.get("labels", {}).get(COMPONENT) == "broker"
        if is_broker and ZONE not in metadata.get("annotations", {}):
            self._pods.put_nowait(key)

    def volumes_listed(self, namespace: str | None) -> None:
        self._namespaces.put_nowait(namespace or "")  # The empty name stands for all.

    async def copy_zones(self) -> None:
        """Tells each new broker pod its node's zone, which it cannot read and waits for."""
        loop = asyncio.get_running_loop()
        while True:
            key = await self._pods.get()
            try:
                await self._copy_zone(key)
            except KubeError as error:
                logger.warning("cannot tell %s its zone: %s", key, error)
                if error.status not in (403, 404):
                    loop.call_later(_ZONE_RETRY.delay(), self._pods.put_nowait, key)

    async def protect_volumes(self) -> None:
        """Keeps Argo CD from pruning volumes that no pass plans: a gone or suspended cluster's."""
        loop = asyncio.get_running_loop()
        while True:
            namespace = await self._namespaces.get()
            try:
                listing = await self._kube.list(VOLUME, namespace, {MANAGED_BY: MANAGER})
                for metadata in (claim["metadata"] for claim in listing["items"]):
                    if not NEVER_PRUNED.items() <= metadata.get("annotations", {}).items():
                        key = Key(VOLUME, metadata["namespace"], metadata["name"])
                        await self._kube.merge(key, {"metadata": {"annotations": NEVER_PRUNED}})
            except KubeError as error:
                logger.warning("cannot annotate the volumes, and will retry: %s", error)
                loop.call_later(_VOLUME_RETRY.delay(), self.volumes_listed, namespace)

    async def _copy_zone(self, key: Key) -> None:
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
            return ""  # The operator was installed without the right to read nodes.
        return str(node["metadata"].get("labels", {}).get(ZONE_LABEL, "")) if node else ""
