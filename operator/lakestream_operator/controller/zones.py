"""Tells each broker pod the zone of its node, which the pod itself cannot read."""

import logging

from lakestream.runtime.backoff import Backoff
from lakestream_operator.controller.work_queue import WorkQueue
from lakestream_operator.kube.client import KubeError
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.workloads.naming import COMPONENT
from lakestream_operator.plan.workloads.pods import ZONE, ZONE_LABEL
from lakestream_operator.resources import Key

logger = logging.getLogger(__name__)


class ZoneAnnotator(WorkQueue[Key]):
    """Copies the zone onto each new broker pod, whose init container waits for it."""

    backoff = Backoff(1, factor=1)

    def pod_changed(self, key: Key, metadata: Body) -> None:
        is_broker = metadata.get("labels", {}).get(COMPONENT) == "broker"
        if is_broker and ZONE not in metadata.get("annotations", {}):
            self.add(key)

    def _should_retry(self, key: Key, error: KubeError) -> bool:
        logger.warning("cannot tell %s its zone: %s", key, error)
        return error.status not in (403, 404)

    async def _handle(self, key: Key) -> None:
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
