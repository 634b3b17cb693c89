"""Annotates every embedded cluster's volume, so that Argo CD never prunes it.

A pass cannot do this alone: a volume outlives its cluster, and a suspended cluster is not planned.
"""

import logging

from lakestream.runtime.backoff import Backoff
from lakestream_operator.controller.work_queue import WorkQueue
from lakestream_operator.kube.client import KubeError
from lakestream_operator.kube.objects import MANAGER
from lakestream_operator.plan.workloads.naming import MANAGED_BY, NEVER_PRUNED
from lakestream_operator.resources import Key

logger = logging.getLogger(__name__)

_KIND = "PersistentVolumeClaim"


class VolumeAnnotator(WorkQueue[str]):
    """Takes each namespace whose volumes have been listed; the empty name stands for all."""

    backoff = Backoff(10, factor=1)

    def _should_retry(self, namespace: str, error: KubeError) -> bool:
        logger.warning("cannot annotate the volumes, and will retry: %s", error)
        return True

    async def _handle(self, namespace: str) -> None:
        for claim in (await self._kube.list(_KIND, namespace, {MANAGED_BY: MANAGER}))["items"]:
            metadata = claim["metadata"]
            if not NEVER_PRUNED.items() <= metadata.get("annotations", {}).items():
                key = Key(_KIND, metadata["namespace"], metadata["name"])
                await self._kube.merge(key, {"metadata": {"annotations": NEVER_PRUNED}})
