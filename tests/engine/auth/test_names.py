"""Names that look like paths stay names."""

import pytest

from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import MaterializationPolicy, TableCatalog, TableIdentifier
from lakestream.api.streams import Namespace, Stream
from lakestream.objects import open_object_store
from lakestream.registry.connect import open_registry
from lakestream.roles.compactor import compaction_of, materializer_of
from tests.support.logs import append
from tests.support.scheduling import step_until_idle
from tests.support.stores import Stores

PATHS = ["..", "../../../out", "a/../../../../out", "%2e%2e%2f%2e%2e%2fout", "..\\..\\out"]


@pytest.mark.parametrize("key", ["../out", "wal/../../out", "/out", "wal//x", "..\\out", "a\0b"])
async def test_an_object_key_cannot_leave_the_prefix(stores, key):
    objects = open_object_store(stores.storage)
    for attempt in (objects.put(key, b"x"), objects.get(key), objects.delete([key])):
        with pytest.raises(InvalidArgument, match="inside the storage prefix"):
            await attempt


async def test_no_stream_or_table_name_writes_outside_its_folder(tmp_path):
    home = tmp_path / "a/b/c/d/e"

    def declare(draft):
        draft.put_namespace(Namespace(".."))
        draft.create_stream(Stream("..", ".."))
        for kind in ("ICEBERG", "DELTA"):
            draft.put_table_catalog(TableCatalog(kind, kind))
            draft.create_topic("..", f"...{kind}", policy=MaterializationPolicy(kind))
            for number, path in enumerate([*PATHS, str(tmp_path / "out")]):
                policy = MaterializationPolicy(kind, table_identifier=TableIdentifier(path, path))
                draft.create_topic("shop", f"{kind}-{number}", policy=policy)

    async with Stores.embedded(home).open() as engine, open_registry(engine.metadata) as registry:
        await engine.catalog.edit(declare)
        for log_id in engine.catalog.current.by_log:
            await append(engine, log_id, b"x")
        await compaction_of(engine).run()
        tables = materializer_of(engine, registry, interval=0.05, secrets=None)
        await step_until_idle(engine, tables)
        await tables.aclose()

    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert all(p.is_relative_to(home / "objects") or "metadata.db" in p.name for p in files)
    for mark in (".metadata.json", "_delta_log"):
        of_tables = [path for path in files if mark in str(path)]
        assert of_tables
        assert all(path.is_relative_to(home / "objects/tables") for path in of_tables)
