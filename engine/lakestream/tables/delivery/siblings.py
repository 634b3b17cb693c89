"""Keeps the several tables of one stream out of each other's way.

Invariant: a table has one progress and one writer, whichever of the stream's policies gives it.
"""

from collections.abc import Mapping

from lakestream.api.catalog import Catalog
from lakestream.api.policy import ErrorMode, Framework, WriteMode
from lakestream.api.resolution import Resolution
from lakestream.api.tables import MAIN, DeclaredTable, additional_key, tables_of, target_of
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.leases import Leases
from lakestream.tables import sql
from lakestream.tables.sink import TableUnusable
from lakestream.tables.state import Progress
from lakestream.tables.toolkit.claim import Claim


def lease_name(key: str) -> str:
    return f"table/{key}"


def siblings_of(catalog: Catalog, table: DeclaredTable) -> list[DeclaredTable]:
    stream = catalog.by_id.get(table.stream.id)
    if stream is None or not stream.additional:
        return []
    return [other for other in tables_of(catalog, stream) if other.key != table.key]


def merge_logs(catalog: Catalog, table: DeclaredTable) -> bool:
    """Whether a sibling needs merged blocks. Those suit any table, so that all can share them."""
    frameworks = (t.resolution.policy.framework or Framework() for t in siblings_of(catalog, table))
    return any(
        each.write_mode not in (None, WriteMode.APPEND)
        or (each.error_handling and each.error_handling.mode == ErrorMode.SUSPEND)
        for each in frameworks
    )


async def take_progress(
    metadata: MetadataStore, leases: Leases, lease: Lease, catalog: Catalog, table: DeclaredTable
) -> tuple[Progress | None, str] | None:
    """Reads the table's progress and settings. Returns None while another worker has them.

    Progress moves with a table that was the main one and is now an additional one, or the reverse.
    """
    main, target = table.stream.id, target_of(table.resolution)
    aside = additional_key(main, target)
    while True:
        saved = await metadata.read(sql.load, [main, aside])
        former = saved[main][0].target if main in saved else None
        heirs = (t for t in (table, *siblings_of(catalog, table)) if t.policy_name != MAIN)
        if heir := next((t for t in heirs if target_of(t.resolution) == former), None):
            source = main
        elif table.policy_name == MAIN and aside in saved:
            source, heir = aside, table
        else:
            return saved.get(table.key, (None, ""))
        if table.key not in (source, heir.key):
            return saved.get(table.key, (None, ""))
        other_key = heir.key if source == table.key else source
        async with leases.hold(lease_name(other_key)) as other:
            if other is None:
                return None
            expected = former if source == main else target
            await metadata.write(sql.move, [lease, other], source, expected, heir, watermark=False)


async def twins_of(
    metadata: MetadataStore, catalog: Catalog, table: DeclaredTable, saved: Progress
) -> dict[str, str]:
    """Returns the stream's other tables of the same name, by their generations.

    Two TableCatalogs may lead to one place. Where that shows in their connections, this raises
    `TableUnusable` for the table that came later.
    """
    ours = table.resolution
    twins = [t for t in siblings_of(catalog, table) if t.resolution.table == ours.table]
    known = await metadata.read(sql.progress_of, [t.key for t in twins]) if twins else {}
    found = {}
    for twin in twins:
        progress, name = known.get(twin.key), twin.resolution.full_name
        generation = progress.generation if progress and progress.table == name else ""
        is_earlier = generation or twin.policy_name < table.policy_name
        if is_earlier and not saved.generation and same_place(twin.resolution, ours):
            raise _taken(name)
        if generation and generation != saved.generation:
            found[generation] = name
    return found


def check_claim(claim: Claim | None, twins: Mapping[str, str]) -> None:
    if claim and claim.generation in twins:
        raise _taken(twins[claim.generation])


def same_place(one: Resolution, other: Resolution) -> bool:
    """Whether the connections are alike, as those of all that use the built-in catalog are."""
    hidden = one.catalog.name != other.catalog.name and one.catalog.secret_keys
    alike = (one.catalog.type, one.connection) == (other.catalog.type, other.connection)
    return alike and not hidden


def _taken(name: str) -> TableUnusable:
    return TableUnusable(
        f"tableIdentifier: this is the table that the stream already writes as {name}; "
        "choose another"
    )
