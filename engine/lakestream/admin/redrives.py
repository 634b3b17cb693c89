"""Records that a stream's dead letters are to be tried again. A compactor does the work."""

from lakestream.api.admin import RedriveAsked
from lakestream.api.catalog import Draft
from lakestream.api.errors import InvalidArgument
from lakestream.api.tables import MAIN, chosen_table
from lakestream.storage.cluster.catalog_cache import CatalogCache


async def ask_for_redrive(catalog: CatalogCache, name: str, table_name: str = "") -> RedriveAsked:
    """`name` is as `Catalog.named` takes it, and `table_name` as `chosen_table` does."""

    def edit(draft: Draft) -> RedriveAsked:
        if (stream := draft.named(name)) is None:
            raise InvalidArgument(f"there is no stream {name[:300]}")
        key, policy_name, seen, table = chosen_table(draft, stream, table_name)
        if table.policy.framework and table.policy.framework.paused:
            raise InvalidArgument(f"table {table.full_name} is paused; unset framework.paused")
        request = seen.redrives + 1
        if policy_name == MAIN:
            draft.update_stream(stream, redrives=request)
        else:
            counts = stream.additional_redrives | {key: request}
            draft.update_stream(stream, additional_redrives=counts)
        return RedriveAsked(stream.namespace, stream.topic or stream.name, request, policy_name)

    return await catalog.edit(edit)
