"""What waits until no broker of an older release is running."""

import contextlib

from kio.schema.api_versions.v3.response import ApiVersionsResponse
from kio.serial import entity_reader

from lakestream.kafka import features
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.cluster import processes
from lakestream.metadata.cluster.processes import Process
from lakestream.metadata.schema import cluster as cluster_table
from tests.support.waiting import until


@contextlib.contextmanager
def older_broker(broker):
    """Lists a broker of format 1 in the zone b, as that of a cluster that is being upgraded."""

    def write(step, *arguments):
        broker.run(lambda engine: engine.metadata.write(step, *arguments, watermark=False))

    write(lambda connection: connection.execute(cluster_table.update().values(format=1)))
    write(processes.beat, "old", Process("broker", 9, "127.0.0.1", 1, "b", format=1), 600_000)
    until(lambda: len(broker.run(lambda engine: engine.processes.refresh())) == 2)
    yield
    write(processes.leave, "old")
    until(lambda: len(broker.run(lambda engine: engine.processes.refresh())) == 1)


def feature_levels(wire):
    """The supported and the finalized ones, as a second codec reads them, and their epoch."""
    wire.send("ApiVersions", 3)
    response, _ = entity_reader(ApiVersionsResponse)(wire.read_frame(), 4)
    supported = {each.name: each.max_version for each in response.supported_features}
    finalized = {each.name: each.max_version_level for each in response.finalized_features}
    return supported, finalized, response.finalized_features_epoch >= 0


def test_features_racks_and_a_new_config_wait_for_the_last_older_broker(start):
    connect = start()
    wire = connect()
    wire.create_topic("t")
    limit = [{"name": "max.decompressed.message.bytes", "value": "100"}]
    change = {"resources": [{"resource_type": 2, "resource_name": "t", "configs": limit}]}
    with older_broker(connect.broker):
        assert feature_levels(connect()) == (features.LEVELS, {}, False)
        assert wire.fetch("t", 0, rack_id="b").preferred_read_replica == -1
        (refused,) = wire.call("AlterConfigs", 2, **change).responses
        assert refused.error_code == Code.POLICY_VIOLATION
        assert "broker 9" in refused.error_message
    assert feature_levels(connect()) == (features.LEVELS, features.LEVELS, True)
    assert wire.call("AlterConfigs", 2, **change).responses[0].error_code == Code.NONE
