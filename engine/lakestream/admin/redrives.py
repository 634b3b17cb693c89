"""Records that a stream's dead letters are to be tried again. A compactor does the work."""

from lakestream.api.admin import RedriveAsked
from lakestream.api.catalog import Draft, table_of
from lakestream.api.errors import InvalidArgument
from lakestream.storage.cluster.catalog_cache import CatalogCache


async def ask_for_redrive(catalog: CatalogCache, name: str) -> RedriveAsked:
    """`name` is as `Catalog.named` takes it."""

    def edit(draft: Draft) -> RedriveAsked:
        if (stream := draft.named(name)) is None:
            raise InvalidArgument(f"there is no stream {name[:300]}")
        if (table := table_of(draft, stream)) is None:
            raise InvalidArgument(f"{name} has no table; a MaterializationPolicy gives it one")
        if table.policy.framework and table.policy.framework.paused:
            raise InvalidArgument(f"table {table.full_name} is paused; unset framework.paused")
        stream = draft.update_stream(stream, redrives=stream.redrives + 1)
        return RedriveAsked(stream.namespace, stream.topic or stream.name, stream.redrives)

    return await catalog.edit(edit)
