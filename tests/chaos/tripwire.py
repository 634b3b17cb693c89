"""Stops a piece of work at one of its store calls."""

import contextlib
import functools
import itertools
import shutil

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata.journal import position
from lakestream.objects import folder_of
from lakestream.storage.journal import segments
from tests.support.recovery import unpaired

FAULTS = ("dies", "loses the reply")
_READS = {
    "metadata": ["read", "scan", "check"],
    "unfenced_objects": ["get", "get_versioned", "get_range", "size"],
}
_WRITES = {
    "metadata": ["write", "write_bulk", "commit"],
    "unfenced_objects": ["put", "put_file", "replace", "delete"],
}


class Died(Exception):
    """Once a process has died, no call of it reaches a store."""


class Tripwire:
    """A death comes just after a write: any other leaves what one of those leaves."""

    def __init__(self, engine, step, fault, *, in_reads=True):
        """Without `in_reads`, only a write loses its reply."""
        self.tripped, self._left, self._fault = False, step, fault
        for calls in (_READS, _WRITES):
            counted = calls is _WRITES or (in_reads and fault == "loses the reply")
            for name, methods in calls.items():
                store = getattr(engine, name)
                for method in methods:
                    call = functools.partial(self._call, counted, getattr(store, method))
                    setattr(store, method, call)

    async def _call(self, counted, call, *arguments, **keywords):
        if self.tripped and self._fault != "loses the reply":
            raise Died
        self._left -= counted
        if not counted or self._left != -1:
            return await call(*arguments, **keywords)
        self.tripped = True
        await call(*arguments, **keywords)
        raise StoreUnavailable("no reply") if self._fault == "loses the reply" else Died


def steps(stores):
    """Counts from 0, and puts the stores' folder back as it was before each further step."""
    live = folder_of(stores.storage).parent
    saved = shutil.copytree(live, live.with_name(f"{live.name}-saved"))
    for step in itertools.count():
        yield step
        shutil.rmtree(live)
        shutil.copytree(saved, live)


@contextlib.asynccontextmanager
async def quiet_engine(stores):
    """Nothing runs in its background, so each store call belongs to the work under test."""
    async with unpaired(stores) as engine:
        engine.cluster_id = await engine.pairing.establish()
        await engine.catalog.refresh()
        yield engine


async def ship(engine):
    """Takes cuts until the outbox is empty."""
    metadata = engine.metadata
    while (await metadata.read(position.backlog)).since is not None:
        await segments.ship(metadata, engine.objects, engine.cluster_id, metadata.check_fence)
