"""The connector settings in docs/guides/debezium.md, and a table that follows a real source."""

import asyncio
import json
import re
from collections import Counter

from tests.support.brokers import unique
from tests.support.connect import PATIENCE
from tests.support.manifests import ROOT
from tests.support.waiting import eventually


def guide_block(word):
    """The guide's one block of JSON that has this word."""
    blocks = re.findall(r"```json\n(.*?)```", (ROOT / "docs/guides/debezium.md").read_text(), re.S)
    (block,) = (each for each in blocks if word in each)
    return json.loads(block)


def guide_settings(connector):
    common = guide_block("io.debezium.connector.postgresql")
    del common["plugin.name"]
    return common | guide_block(f"io.debezium.connector.{connector}")


def new_name():
    return unique().replace("-", "_")


class Follower:
    """The Iceberg table of a source, whose `difference(rows)` is empty when the two are equal."""

    def __init__(self, lake, worker, source, connector="source"):
        self._lake, self._worker, self._source, self._connector = lake, worker, source, connector
        self.topic = f"{connector}.{source.database}.{source.name}"
        self._table = self.topic.replace(".", "_")

    async def declare(self, partitions=1, framework=None, **policy):
        framework = {"writeMode": "CDC", **(framework or {})}
        await self._lake.declare(self.topic, partitions, "REGISTRY", framework=framework, **policy)
        return self

    async def rows(self):
        """As DuckDB reads them."""
        return await self._lake.rows(self._table) or []

    async def catches_up(self):
        """Waits until the table equals its source."""

        def equal(rows):
            difference = self._source.difference(rows)
            assert not difference, "\n".join(difference)

        await self._until(equal)

    async def has(self, expected, *names):
        """Waits until these columns have the values, where they are not the source's."""

        def equal(rows):
            assert Counter(tuple(map(row.get, names)) for row in rows) == Counter(expected)

        await self._until(equal)

    async def _until(self, check):
        """No record may be bad on the way."""

        async def passes():
            await asyncio.to_thread(self._worker.is_running, self._connector)
            await self._lake.deliver()
            status = await self._lake.status(self.topic)
            letters = await self._lake.letters("failure_reason", table=self._table)
            if letters or (status and status.state == "SUSPENDED"):
                raise RuntimeError(f"{status}\n{letters}")
            check(await self.rows())
            return status

        status = await eventually(passes, timeout=PATIENCE)
        assert (status.state, status.message) == ("RUNNING", "")
