"""Gathers the schemas that a schema refers to, directly or not."""

from collections.abc import Awaitable, Callable, Iterable

from lakestream.registry.values import Reference, SchemaSource
from lakestream.schemas.definitions import Definition, check_size
from lakestream.schemas.errors import InvalidSchema, shorten


async def resolve(
    source: SchemaSource, fetch: Callable[[Reference], Awaitable[SchemaSource | None]]
) -> Definition:
    """Returns the schema with the text of each import, every one after those that it imports."""
    imports: list[tuple[str, str]] = []
    seen: set[Reference] = set()
    size = 0

    async def gather(references: Iterable[Reference]) -> None:
        nonlocal size
        for reference in references:
            if reference in seen:
                continue
            seen.add(reference)
            check_size("", len(seen), size)
            found = await fetch(reference)
            if found is None or found.format != source.format:
                raise InvalidSchema(
                    f"it refers to version {reference.version} of {shorten(reference.subject)},"
                    f" and there is no such {source.format} schema"
                )
            size += len(found.text)
            await gather(found.references)
            imports.append((reference.name, found.text))

    check_size(source.text)
    await gather(source.references)
    return Definition(source.format, source.text, tuple(imports))
