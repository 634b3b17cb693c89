"""Asks a registry for the schemas that a topic's records name, and remembers those that it has."""

from collections.abc import Iterator
from itertools import islice
from uuid import UUID

from lakestream.schemas.confluent_framing import SchemaName
from lakestream.schemas.source import SchemaOfGuid, SchemaRegistry

NAMES_AT_ONCE = 64


class SchemaLookup:
    """Finds a schema under any subject of the namespace. Its version is that in `subject`."""

    def __init__(self, registry: SchemaRegistry, subject: str, namespace: str) -> None:
        self._registry, self._asker = registry, (subject, namespace)
        self._known: dict[SchemaName, SchemaOfGuid] = {}

    async def find(
        self, names: Iterator[SchemaName], all_of_them: bool
    ) -> dict[SchemaName, SchemaOfGuid | None]:
        """Gives None for a name that the registry lacks.

        In binary data, each value may seem to name another schema. So without `all_of_them`, the
        search ends when `NAMES_AT_ONCE` names in a row are unknown, and leaves the others out.
        """
        found: dict[SchemaName, SchemaOfGuid | None] = {}
        while some := list(islice(names, NAMES_AT_ONCE)):
            new = [name for name in some if name not in self._known]
            if ids := [name for name in new if isinstance(name, int)]:
                for schema_id, schema in (await self._registry.by_ids(ids, *self._asker)).items():
                    self._known[schema_id] = SchemaOfGuid(schema_id, schema)
            if guids := [name for name in new if isinstance(name, UUID)]:
                self._known.update((await self._registry.by_guids(guids, *self._asker)).items())
            found |= {name: self._known.get(name) for name in some}
            if not all_of_them and self._known.keys().isdisjoint(some):
                break
        return found
