"""One replica of the operator: it campaigns for the Lease, and runs the manager while it leads."""

import asyncio
import secrets
import signal
import socket

from lakestream.net.probes import probes
from lakestream_operator.controller.manager import Manager
from lakestream_operator.controller.reconciler import Settings
from lakestream_operator.kube.client import Credentials, Kube
from lakestream_operator.kube.election import Election
from lakestream_operator.kube.objects import MANAGER
from lakestream_operator.plan.workloads.naming import APIS
from lakestream_operator.resources import Key


class Replica:
    """The operator's process, whether it leads or stands by."""

    def __init__(self, credentials: Credentials, settings: Settings) -> None:
        self._credentials = credentials
        self._settings = settings
        self._election: Election | None = None
        self._manager: Manager | None = None
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"

    async def serve(self, host: str, metrics_port: int) -> None:
        """Runs with probes and metrics, until SIGTERM or SIGINT."""
        async with probes(host, metrics_port, self.unready):
            running = asyncio.create_task(self.run())
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, running.cancel)
            await asyncio.wait([running])
        if not running.cancelled():
            running.result()

    async def run(self) -> None:
        """Takes part in the election until it is cancelled."""
        settings, intervals = self._settings, self._settings.intervals

        async def lead() -> None:
            self._manager = Manager(self._credentials, kube, settings)
            try:
                await self._manager.run()
            finally:
                self._manager = None

        async with self._credentials.session(timeout=intervals.request) as session:
            kube = Kube(self._credentials.server, session, APIS)
            lease = Key("Lease", settings.installation.namespace, MANAGER)
            period = 2 * intervals.retry
            self._election = Election(kube, lease, self.identity, intervals.lease, period)
            await self._election.run(lead)

    @property
    def leading(self) -> bool:
        return self._manager is not None

    def unready(self) -> str | None:
        """Why this replica is not ready, if it is not. A standby is ready if it could take over."""
        if self._manager and not self._manager.watches.complete.is_set():
            return self._manager.watches.unready_reason
        return self._election.unready_reason if self._election else "starting"
