from lakestream.metadata.cluster.processes import Process
from tests.support.waiting import eventually


async def test_two_brokers_with_one_id_are_told(embedded_stores, caplog):
    async with (
        embedded_stores.open(process_lifetime=600) as first,
        embedded_stores.open(process_lifetime=0.9) as second,
        first.processes.join(Process("broker", 7, port=1)),
        second.processes.join(Process("broker", 7, port=2)),
    ):
        await eventually(lambda: "Another live broker has id 7" in caplog.text)
