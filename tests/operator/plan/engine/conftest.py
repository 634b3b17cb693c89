import itertools

import pytest

from lakestream.metadata import dialect
from lakestream.registry.connect import open_registry
from lakestream.roles.admin import admin_of
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream_operator.admin_client import AdminClient, converge
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.resources import Key, parse
from tests.support.harnesses import iceberg
from tests.support.lake import Lake
from tests.support.manifests import HOME, catalog, cluster


def key_of(body):
    return Key(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])


class Operator:
    """The controller's part in a cluster's engine state, with a dict in place of Kubernetes."""

    def __init__(self, engine, api):
        self.engine, self.api = engine, api
        self.resources, self.secrets = {}, {}
        self._serial = itertools.count(1000)
        self.put(cluster(allowedNamespaces=["shop", "bank"]))
        self.restart()

    def restart(self):
        self.planner, self.client = Planner(), AdminClient(self.api)

    def put(self, *bodies):
        for body in bodies:
            known, serial = self.resources.get(key_of(body)), next(self._serial)
            identity = {
                "uid": known.metadata.uid if known else f"uid-{serial}",
                "creationTimestamp": known.metadata.creation_timestamp if known else str(serial),
            }
            self.resources[key_of(body)] = parse(body | {"metadata": identity | body["metadata"]})

    async def apply(self, *bodies, refresh=True):
        self.put(*bodies)
        others = dict(self.resources)
        own = others.pop(key_of(cluster()))
        self.plan = await converge(
            self.planner, self.client, own, others.values(), self.secrets, refresh=refresh
        )
        assert self.client.error or not self.plan.changes

    async def remove(self, *bodies):
        for body in bodies:
            del self.resources[key_of(body)]
        await self.apply()

    async def delete(self, body):
        """As `kubectl delete` does while a finalizer is set."""
        await self.apply(body | {"metadata": body["metadata"] | {"deletionTimestamp": "now"}})

    def condition(self, body):
        return self.plan.conditions[key_of(body)]

    def reasons(self, *bodies):
        return [self.condition(body).reason for body in bodies]

    def holds_finalizer(self, body):
        return key_of(body) in self.plan.finalizers

    @property
    def catalog(self):
        return self.engine.catalog.current

    def topic(self, name="orders"):
        return self.catalog.topics.get(name)

    def table(self, name="orders"):
        resolved = self.catalog.resolve(self.topic(name))
        return resolved and resolved.full_name


@pytest.fixture
async def operator(embedded_engine):
    async with open_registry(embedded_engine.metadata) as registry:
        api = admin_of(embedded_engine, registry)
        yield Operator(embedded_engine, api)
        await api.close()


@pytest.fixture
async def lake(request, operator, tmp_path):
    """The Iceberg tables of the operator's cluster, whose TableCatalog is already applied."""
    for harness in iceberg.harness(request, tmp_path):
        async with Lake.open(operator.engine, harness, tmp_path) as opened:
            opened.namespace = HOME
            await operator.apply(catalog())
            yield opened


@pytest.fixture
def wait(monkeypatch):
    """Moves the database's clock on by so many milliseconds."""
    now_ms, now, waited = dialect.now_ms, DatabaseClock.now_ms, []
    monkeypatch.setattr(DatabaseClock, "now_ms", lambda clock: now(clock) + sum(waited))
    monkeypatch.setattr(dialect, "now_ms", lambda connection: now_ms(connection) + sum(waited))
    return waited.append
