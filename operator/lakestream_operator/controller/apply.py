"""Brings Kubernetes objects to their planned state, with server-side apply."""

import hashlib
import json
import logging
from typing import Any

from lakestream_operator.controller.cache import ObjectCache
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.plan.workloads.naming import annotated, key_of
from lakestream_operator.resources import GROUP, Key

logger = logging.getLogger(__name__)

_PLANNED = f"{GROUP}/planned"
# No live object has this version, so an apply that carries it can only create.
_ONLY_CREATE = {"resourceVersion": "1"}


class Applier:
    """Applies and deletes one cluster's objects. An object that is in sync costs no request."""

    def __init__(self, kube: Kube, objects: ObjectCache) -> None:
        self._kube = kube
        self._objects = objects
        # Each last plan and what the server made of it, so that its defaults are no difference.
        self._applied: dict[Key, tuple[Body, Body]] = {}

    async def apply(self, planned: Body, live: Body | None) -> Body:
        """Creates or updates the object if it differs from the plan, and returns it as it is."""
        key = key_of(planned)
        if live and self._is_in_sync(key, planned, live):
            return live
        logger.info("%s %s", "updating" if live else "creating", key)
        body = await self._objects.keep(key, self._write(key, planned, live))
        assert body is not None
        self._applied[key] = planned, _content(body)
        return body

    async def delete(self, live: Body) -> None:
        key = key_of(live)
        if "deletionTimestamp" not in live["metadata"]:
            logger.info("deleting %s", key)
            await self._objects.keep(key, self._kube.delete(key, live["metadata"]["uid"]))

    def forget(self, but: set[Key]) -> None:
        self._applied = {key: value for key, value in self._applied.items() if key in but}

    def _is_in_sync(self, key: Key, planned: Body, live: Body) -> bool:
        if "deletionTimestamp" in live["metadata"]:
            return True  # It is created again once it has gone.
        if self._applied.get(key) == (planned, _content(live)):
            return True
        if _edited_by_others(live) or not _contains(live, _stamped(planned)):
            return False
        self._applied[key] = planned, _content(live)
        return True

    async def _write(self, key: Key, planned: Body, live: Body | None) -> Body:
        body = _stamped(planned)
        if live is None:
            body["metadata"] |= _ONLY_CREATE
        else:
            # A Secret was planned from its content, so it must be unchanged. Others keep their uid.
            guard = "resourceVersion" if key.kind == "Secret" else "uid"
            body["metadata"][guard] = live["metadata"][guard]
        if live is None or "spec" not in planned or not _edited_by_others(live):
            return await self._kube.apply(body)
        # An apply keeps list items that others added, and may collide with them. A merge patch
        # replaces whole lists.
        whole = {"metadata": {"uid": live["metadata"]["uid"]}, "spec": planned["spec"]}
        try:
            applied = await self._kube.apply(body)
        except KubeError as error:
            if error.status != 422:
                raise
            await self._kube.merge(key, whole)
            return await self._kube.apply(body)
        return applied if _contains(applied, body) else await self._kube.merge(key, whole)


def _stamped(planned: Body) -> Body:
    """Annotates the object with a digest of its plan, which reveals a field that left the plan.

    The digest covers a Secret's keys, never its values.
    """
    outline = planned | {"data": sorted(planned.get("data", ()))}
    stamp = hashlib.sha256(json.dumps(outline, sort_keys=True).encode()).hexdigest()[:16]
    return annotated(planned, {_PLANNED: stamp})


def _content(live: Body) -> Body:
    kept = ("uid", "labels", "annotations", "ownerReferences")
    return live | {"metadata": {name: live["metadata"].get(name) for name in kept}, "status": None}


def _edited_by_others(live: Body) -> bool:
    return any(
        entry["manager"] != MANAGER and "f:spec" in entry.get("fieldsV1", {})
        for entry in live["metadata"].get("managedFields", ())
        if live["kind"] != "PersistentVolumeClaim"  # Binding fills in its spec.
    )


def _contains(live: Any, planned: Any) -> bool:
    """Whether `live` has all of `planned`. It may have more, such as the server's defaults."""
    if isinstance(planned, dict):
        found = live if isinstance(live, dict) else {}
        return all(_contains(found.get(name), value) for name, value in planned.items())
    if isinstance(planned, list):
        items = live if isinstance(live, list) else []
        return len(items) == len(planned) and all(map(_contains, items, planned))
    return bool(live == planned or (live is None and not planned))
