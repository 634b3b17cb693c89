"""Elects one leader among the operator's replicas, on a Lease.

A leader works only while its last renewal is younger than two thirds of the lease's duration,
counted from when it was sent. A candidate takes over only after it has seen the Lease unchanged for
the whole duration. Both count on their own clocks, so clock skew does not matter.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime

from prometheus_client import Gauge

from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.kube.objects import Body, ObjectKey

logger = logging.getLogger(__name__)

_LEADER = Gauge("lakestream_operator_leader", "1 while this replica holds the Lease")

Work = Callable[[], Coroutine[None, None, None]]


class _HeldByAnother(Exception):
    pass


class Election:
    """One replica's part in the election. It acquires or renews the Lease every `period`."""

    def __init__(
        self, kube: Kube, lease: ObjectKey, identity: str, duration: float, period: float
    ) -> None:
        self._kube, self._key, self._identity = kube, lease, identity
        self._duration, self._period = duration, period
        self._seen: tuple[str | None, float] = (None, 0.0)  # The Lease's version, and since when.
        self.unready_reason: str | None = "the Lease has not been read yet"

    async def run(self, work: Work) -> None:
        """Runs `work` whenever this replica leads, and cancels it the moment that ends."""
        try:
            while True:
                await self._lead(work, await self._campaign())
        finally:
            await self._release()

    async def _campaign(self) -> float:
        logger.info("waiting for %s", self._key)
        while True:
            with contextlib.suppress(_HeldByAnother):
                if valid_until := await self._acquire_or_renew():
                    return valid_until
            await asyncio.sleep(self._period)

    async def _lead(self, work: Work, valid_until: float) -> None:
        logger.info("leading as %s", self._identity)
        _LEADER.set(1)
        try:
            async with asyncio.timeout_at(valid_until) as term, asyncio.TaskGroup() as tasks:
                tasks.create_task(work())
                while True:
                    await asyncio.sleep(self._period)
                    if (renewed := await self._acquire_or_renew()) and not term.expired():
                        term.reschedule(renewed)
        except* _HeldByAnother:
            logger.warning("stopped leading: another replica holds %s", self._key)
        except* TimeoutError:
            logger.warning("stopped leading: %s could not be renewed in time", self._key)
        finally:
            _LEADER.set(0)

    async def _acquire_or_renew(self) -> float | None:
        """Takes or renews the Lease, and returns until when it is safe to act on it."""
        started = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(self._duration / 3):
                lease = await self._kube.get(self._key)
                self.unready_reason = None
                if lease is None:
                    await self._kube.create(self._renewed(None))
                elif self._is_available(lease):
                    await self._kube.replace(self._renewed(lease))
                else:
                    raise _HeldByAnother
        except (KubeError, TimeoutError) as error:
            if not isinstance(error, KubeError) or error.status != 409:
                cause = str(error) or "no answer in time"
                self.unready_reason = f"cannot claim {self._key}: {cause}"
                logger.warning("%s", self.unready_reason)
            return None
        return started + self._duration * 2 / 3

    def _is_available(self, lease: Body) -> bool:
        now, spec = asyncio.get_running_loop().time(), lease.get("spec", {})
        if self._seen[0] != (version := lease["metadata"]["resourceVersion"]):
            self._seen = version, now
        if spec.get("holderIdentity", "") in ("", self._identity):
            return True
        return bool(now - self._seen[1] > spec.get("leaseDurationSeconds", self._duration))

    def _renewed(self, lease: Body | None) -> Body:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        kind, namespace, name = self._key
        new: Body = {"apiVersion": "coordination.k8s.io/v1", "kind": kind}
        lease = lease or new | {"metadata": {"name": name, "namespace": namespace}}
        spec = dict(lease.get("spec", {}))
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", -1) + 1
            spec |= {"acquireTime": now, "leaseTransitions": transitions}
        spec |= {"holderIdentity": self._identity, "renewTime": now}
        return lease | {"spec": spec | {"leaseDurationSeconds": math.ceil(self._duration)}}

    async def _release(self) -> None:
        """Gives the Lease up, so that the next leader need not wait for it to expire."""
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(self._duration / 3):
                while lease := await self._kube.get(self._key):
                    if lease.get("spec", {}).pop("holderIdentity", None) != self._identity:
                        return
                    try:
                        await self._kube.replace(lease)
                        return
                    except KubeError as error:
                        if error.status != 409:  # A cancelled renewal may have arrived after all.
                            raise
