"""The snapshot of a backup makes no transaction dearer for the brokers."""

import pytest

from lakestream.api.access import Access
from lakestream.api.idempotence import AppendStatus, ProducerSequence
from lakestream.api.transactions import Caller
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups.offsets import Commit, Committed, MemberIdentity
from lakestream.metadata.log import transactional_ids
from lakestream.metadata.log.append import Append
from lakestream.transactions.sql import steps
from tests.support.committing import Writer, buffers, held_snapshot, lone_store
from tests.support.logs import AUTO, new_logs
from tests.support.stores import Stores

ANYONE = BoundAccess(Access("shop"), RequiredAcl(group=Operation.READ))
CALLER = Caller("t", None, joins=True)
# Leaves the old rows of 10,000 transactions, in less time than they would take.
_AGE = """
DO $$ DECLARE place tid := (SELECT ctid FROM transactional_ids); BEGIN
    FOR n IN 1..10000 LOOP
        UPDATE transactional_ids SET version = version + 1, state = 'Ongoing' WHERE ctid = place
        RETURNING ctid INTO place;
    END LOOP;
END $$;
UPDATE transactional_ids SET state = 'CompleteAbort';
INSERT INTO open_ranges SELECT id, -n, 1 FROM logs, generate_series(1, 10000) AS n;
INSERT INTO staged_offsets SELECT 'g', producer_id, n, 1, 'shop', 0, 0, ''
FROM transactional_ids, generate_series(1, 10000) AS n;
"""


@pytest.mark.parametrize("analyzed", [False, True])
async def test_transactions_and_sweeps_visit_no_old_versions(postgres, embedded_stores, analyzed):
    url = postgres.new_database()
    async with Stores(url, embedded_stores.storage).open() as engine:
        [log_id] = await new_logs(engine, 1, AUTO)
    async with lone_store(url) as store:

        def write(act, *arguments):
            return store.write(act, *arguments, watermark=False)

        def run(statements):
            return write(lambda connection: connection.exec_driver_sql(statements).close())

        who = (await write(steps.initialise, CALLER, "shop", None, 600_000)).producer
        writer = Writer(store)

        async def transact():
            nonlocal who
            batch = Append(log_id, b"x", 1, 0, False, ProducerSequence(*who, 0), 0)
            [outcome] = await writer.send([batch._replace(transaction=CALLER)])
            assert outcome.status == AppendStatus.STORED
            member = MemberIdentity(ANYONE, "g")
            offsets = Commit(member, {log_id: Committed(outcome.offset, -1, "")})
            assert not (await write(steps.stage, CALLER, who, offsets)).group_error
            assert (await store.read(transactional_ids.survey)).open == 1
            assert await store.read(transactional_ids.open_names, 10, due=True) == []
            ended = await write(steps.end, CALLER, who, True, 0, float)
            assert ended.released == {log_id: outcome.offset + 1}
            who = ended.producer

        before = await buffers(store, transact)
        if analyzed:
            await run("ANALYZE")
        with held_snapshot(url):
            await run(_AGE)
            await run("DELETE FROM open_ranges; DELETE FROM staged_offsets")
            assert await buffers(store, transact) < before + 60
