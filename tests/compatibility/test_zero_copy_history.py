"""A zero-copy table takes the files that the release wrote, as they are."""

from msgspec.structs import replace

from tests.compatibility import stored
from tests.support.zero_copy import open_lake


async def test_the_release_s_table_is_rebuilt_from_the_release_s_own_file(minio, tmp_path):
    with stored.restored(stored.HERE / "format-1", "sqlite", None, minio, tmp_path) as stores:
        async with open_lake(stores, tmp_path, "shop") as zero:
            [released] = await zero.indexed_files()
            await zero.deliver()
            await zero.update(
                policy=replace(zero.stream().policy, zero_copy=True, rebuild_token="a")
            )
            await zero.deliver()
            assert (await zero.engine.metadata.read_cluster()).identity.format == 2
            assert released in await zero.pinned_files()
            rows = await zero.query('SELECT "partition", value, headers FROM t ORDER BY "offset"')
    assert [row[:2] for row in rows] == [(0, value) for value in stored.VALUES]
    assert [(h["name"], h["value"]) for h in rows[0][2]] == stored.HEADERS
