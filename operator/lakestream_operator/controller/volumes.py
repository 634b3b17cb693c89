"""Keeps Argo CD off every embedded cluster's volume, also one that no pass looks at.

A volume outlives its cluster, and a suspended cluster's is not planned.
"""

import asyncio
import logging

from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.plan.workloads.naming import MANAGED_BY, MANAGER, NEVER_PRUNED
from lakestream_operator.resources import Key

logger = logging.getLogger(__name__)

_KIND = "PersistentVolumeClaim"


class Volumes:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._waiting: asyncio.Queue[str] = asyncio.Queue()

    def notice(self, namespace: str | None) -> None:
        """The watch on a namespace's volumes has begun, or on all for None."""
        self._waiting.put_nowait(namespace or "")

    async def run(self) -> None:
        while True:
            namespace = await self._waiting.get()
            try:
                await self._annotate(namespace)
            except KubeError as error:
                logger.warning("cannot annotate the volumes, and will retry: %s", error)
                asyncio.get_running_loop().call_later(10, self.notice, namespace)

    async def _annotate(self, namespace: str) -> None:
        for claim in (await self._kube.list(_KIND, namespace, {MANAGED_BY: MANAGER}))["items"]:
            metadata = claim["metadata"]
            if not NEVER_PRUNED.items() <= metadata.get("annotations", {}).items():
                key = Key(_KIND, metadata["namespace"], metadata["name"])
                await self._kube.merge(key, {"metadata": {"annotations": NEVER_PRUNED}})
