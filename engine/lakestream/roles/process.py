"""Runs a role as a process: starts it, serves until a signal or a fatal error, and drains it."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import uvloop

from lakestream.api.errors import LakestreamError, StoresNotPaired, StoreUnavailable
from lakestream.repair.relocation import leave_unused_bucket
from lakestream.roles.settings import ProcessSettings
from lakestream.roles.trusted_cas import trusting
from lakestream.runtime.backoff import Backoff
from lakestream.runtime.logging import configure_logging
from lakestream.runtime.memory import freeze_gc
from lakestream.runtime.tasks import stop
from lakestream.storage.cluster.owner import owning
from lakestream.storage.engine import Engine, open_engine

logger = logging.getLogger(__name__)

Role = Callable[[Engine], AbstractAsyncContextManager[object]]

_TERMINATION_LOG = Path("/dev/termination-log")
# A pod often starts at the same time as its stores, so it waits for them. A crash would cost it
# Kubernetes' restart back-off.
_POD_WAIT_SECONDS = 20
_REOPEN = Backoff(first=1, factor=1, jitter=0)


def run(settings: ProcessSettings, role: Role) -> None:
    """Runs the role until SIGTERM or SIGINT. Raises the reason why it cannot start or go on."""
    configure_logging(settings.log_format)
    try:
        with trusting(settings.trusted_cas):
            uvloop.run(_Process(settings, role).serve())
    except Exception as error:
        if _TERMINATION_LOG.exists():  # The cluster's status quotes it.
            bug = "" if isinstance(error, LakestreamError) else f"{type(error).__name__}: "
            with contextlib.suppress(OSError):
                _TERMINATION_LOG.write_text(f"{bug}{error}")
        raise


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


class _Process:
    def __init__(self, settings: ProcessSettings, role: Role) -> None:
        self._settings, self._role = settings, role
        self._engine: Engine | None = None
        self._state = "starting"
        self._signalled = asyncio.Event()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        working = asyncio.create_task(self._work())
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, working)
        await asyncio.wait([working])
        if not working.cancelled():
            working.result()

    def _on_signal(self, working: "asyncio.Task[None]") -> None:
        if self._signalled.is_set():
            os._exit(1)  # Asked twice. Nothing that was acknowledged depends on a clean exit.
        self._signalled.set()
        logger.info("Stopping; a second signal ends the process at once")
        if self._engine is None:
            working.cancel()

    def _not_ready(self) -> str | None:
        return self._engine.monitor.outage if self._engine else self._state

    async def _work(self) -> None:
        from lakestream.net.probes import probes  # aiohttp reads the trusted CAs on import.

        host = self._settings.host
        async with (
            probes(host, self._settings.metrics_port, self._not_ready) as port,
            contextlib.AsyncExitStack() as stack,
        ):
            engine = await self._open(stack)
            if owner := self._settings.owner:
                await stack.enter_async_context(owning(engine.metadata, owner, self._waiting_for))
            await stack.enter_async_context(self._role(engine))
            self._engine = engine
            freeze_gc()
            logger.info("Running in cluster %s; metrics at %s:%d", engine.cluster_id, host, port)
            failure = asyncio.create_task(engine.monitor.failure())
            signalled = asyncio.create_task(self._signalled.wait())
            await asyncio.wait([failure, signalled], return_when=asyncio.FIRST_COMPLETED)
            self._engine, self._state = None, str(engine.metadata.failure or "stopping")
            await stop(failure, signalled)
        if engine.metadata.failure:
            raise engine.metadata.failure

    def _waiting_for(self, cause: str) -> None:
        if cause != self._state:
            logger.warning("Waiting for the stores: %s", cause)
        self._state = cause

    def _set_state(self, state: str) -> None:
        self._state = state

    async def _open(self, stack: contextlib.AsyncExitStack) -> Engine:
        settings = self._settings
        try:
            return await self._open_with_retries(stack)
        except StoresNotPaired:
            if not (settings.owner or settings.awaits_recovery):
                raise
        if settings.owner:
            await leave_unused_bucket(settings.metadata, settings.storage, settings.owner.name)
        if settings.awaits_recovery:
            from lakestream.roles.recovery import await_recovery  # Few starts need its imports.

            await await_recovery(settings, self._set_state)
            self._set_state("starting")
        return await self._open_with_retries(stack)

    async def _open_with_retries(self, stack: contextlib.AsyncExitStack) -> Engine:
        settings = self._settings
        deadline = time.monotonic() + (_POD_WAIT_SECONDS if in_pod() else 0)
        while True:
            opening = open_engine(
                metadata=settings.metadata, storage=settings.storage, options=settings.options
            )
            try:
                return await stack.enter_async_context(opening)
            except StoreUnavailable as error:
                if time.monotonic() >= deadline:
                    raise
                self._waiting_for(str(error))
                await _REOPEN.sleep()
