"""What the overview says of the journal."""

import sqlalchemy as sa

from lakestream.admin.journal import journal_status
from lakestream.metadata import schema
from lakestream.metadata.journal import position
from lakestream.roles.admin import status_reader_of
from lakestream.storage.cluster.pairing import read_marker
from tests.support.logs import new_logs
from tests.support.recovery import stop_shipping, unpaired


def change(engine, statement):
    return engine.metadata.write(lambda c: c.execute(statement).close(), watermark=False)


async def test_an_old_cut_is_healthy_and_a_change_that_waits_is_not(engine):
    await new_logs(engine)
    await engine.shipper.wait(at_once=True)
    stop_shipping(engine)
    at = await engine.metadata.read(position.load)
    long_ago = at.cut_time - 86_400_000
    await change(engine, sa.update(schema.journal_position).values(cut_time=long_ago))
    idle = (await status_reader_of(engine).overview()).journal
    assert (idle.last_cut_ms, idle.last_checkpoint_ms) == (long_ago, at.checkpoint_time)
    assert (idle.lag_seconds, idle.message) == (0, "")
    assert idle.next_recovery == (await read_marker(engine.objects)).recovery_token

    await new_logs(engine, topic="unshipped")
    outbox = schema.journal_outbox
    await change(engine, sa.update(outbox).values(time=outbox.c.time - 60_000))
    behind = await journal_status(engine.metadata)
    assert behind.lag_seconds >= 60
    assert behind.message.startswith("behind")


async def test_a_journal_that_has_not_begun_says_why(embedded_stores):
    async with embedded_stores.open():
        pass
    async with unpaired(embedded_stores) as engine:
        for column, why in ({"checkpoint_time": 0}, "checkpoint"), ({"triggers": ""}, "older"):
            await change(engine, sa.update(schema.journal_position).values(column))
            status = await journal_status(engine.metadata)
            assert status.message.startswith("not begun") and why in status.message
            assert status.last_checkpoint_ms is None
