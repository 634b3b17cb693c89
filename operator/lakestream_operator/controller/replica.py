"""One replica of the operator: it campaigns for the Lease, and works while it leads."""

import secrets
import socket

from lakestream_operator.controller.clusters import Clusters, Settings
from lakestream_operator.controller.election import Election
from lakestream_operator.controller.kube import Credentials, Kube
from lakestream_operator.plan.workloads.objects import MANAGER
from lakestream_operator.resources import Key

# Every call in a pass has a timeout, so one that lasts this long is stuck.
_STUCK_SECONDS = 900


class Replica:
    def __init__(self, credentials: Credentials, settings: Settings) -> None:
        self._credentials = credentials
        self._settings = settings
        self._election: Election | None = None
        self._clusters: Clusters | None = None
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"

    async def run(self) -> None:
        """Until it is cancelled."""
        settings = self._settings

        async def lead() -> None:
            self._clusters = Clusters(self._credentials, kube, settings)
            try:
                await self._clusters.run()
            finally:
                self._clusters = None

        async with self._credentials.session() as session:
            kube = Kube(self._credentials.server, session)
            lease = Key("Lease", settings.installation.namespace, MANAGER)
            self._election = Election(kube, lease, self.identity, settings.pace.lease)
            await self._election.run(lead)

    @property
    def leading(self) -> bool:
        return self._clusters is not None

    def unready(self) -> str | None:
        """A standby is ready when it could take over."""
        if self._clusters and not self._clusters.watches.complete.is_set():
            return self._clusters.watches.trouble
        return self._election.trouble if self._election else "starting"

    def unhealthy(self) -> str | None:
        stuck = self._clusters and self._clusters.longest_pass() > _STUCK_SECONDS
        return "a pass is stuck" if stuck else None
