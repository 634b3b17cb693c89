"""Apache Kafka's own broker and command-line tools, as judges of what Kafka does.

with ApacheKafka() as kafka:  # One KRaft node on loopback.
    tool("topics", "--bootstrap-server", kafka.bootstrap, "--list")
"""

import base64
import subprocess
import uuid

from tests.support.jvm import KAFKA, java
from tests.support.servers import Server
from tests.support.waiting import DEADLINE, free_port

# Kafka logs through SLF4J 1.7, and brings no binding for it.
LOGGER = "org.slf4j:slf4j-simple:1.7.36"
DISTRIBUTION = (
    f"org.apache.kafka:kafka_2.13:{KAFKA}",
    f"org.apache.kafka:kafka-tools:{KAFKA}",
    LOGGER,
)
_WARNINGS_ONLY = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"

# The classes behind Kafka's bin/kafka-NAME.sh.
TOOLS = {
    "acls": "org.apache.kafka.tools.AclCommand",
    "broker-api-versions": "org.apache.kafka.tools.BrokerApiVersionsCommand",
    "client-metrics": "org.apache.kafka.tools.ClientMetricsCommand",
    "cluster": "org.apache.kafka.tools.ClusterTool",
    "configs": "org.apache.kafka.tools.ConfigCommand",
    "console-consumer": "org.apache.kafka.tools.consumer.ConsoleConsumer",
    "console-producer": "org.apache.kafka.tools.ConsoleProducer",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "delete-records": "org.apache.kafka.tools.DeleteRecordsCommand",
    "features": "org.apache.kafka.tools.FeatureCommand",
    "get-offsets": "org.apache.kafka.tools.GetOffsetShell",
    "groups": "org.apache.kafka.tools.GroupsCommand",
    "leader-election": "org.apache.kafka.tools.LeaderElectionCommand",
    "log-dirs": "org.apache.kafka.tools.LogDirsCommand",
    "metadata-quorum": "org.apache.kafka.tools.MetadataQuorumCommand",
    "reassign-partitions": "org.apache.kafka.tools.reassign.ReassignPartitionsCommand",
    "storage": "kafka.tools.StorageTool",
    "topics": "org.apache.kafka.tools.TopicCommand",
}


def tool(name, *arguments, stdin="", fails=False):
    """What `kafka-NAME.sh` prints. It must succeed, or else fail, and then its errors count too."""
    command = java(DISTRIBUTION, _WARNINGS_ONLY, TOOLS[name], *arguments)
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=4 * DEADLINE
    )
    assert bool(done.returncode) == fails, f"kafka-{name}:\n{done.stdout}\n{done.stderr[-3000:]}"
    return done.stdout + done.stderr if fails else done.stdout


def mirror_maker(properties, folder, *java_options):
    """The command of a dedicated MirrorMaker 2. Maven has no artifact of it for Kafka 4.4."""
    # Finds the same plugins as the default, without reading every class at the start.
    properties = {"plugin.discovery": "service_load", **properties}
    file = folder / "mm2.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    artifacts = [f"org.apache.kafka:connect-{name}:4.3.2" for name in ("mirror", "runtime")]
    main = "org.apache.kafka.connect.mirror.MirrorMaker"
    return java((*artifacts, LOGGER), *java_options, main, file)


class ApacheKafka(Server):
    """A broker that is its own controller. `config` adds to its server.properties."""

    def __init__(self, config=None):
        super().__init__()
        self.address = self.bootstrap = f"127.0.0.1:{self.port}"
        controller = f"127.0.0.1:{free_port()}"
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": self.folder / "data",
            "log.cleaner.dedupe.buffer.size": 2**23,
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **(config or {}),
        }
        self._properties = self.folder / "server.properties"
        self._properties.write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        tool("storage", "format", f"--cluster-id={cluster_id}", "--config", self._properties)
        self._starts = 0

    def command(self):
        self._starts = self._started()
        return java(DISTRIBUTION, "kafka.Kafka", self._properties)

    def answers(self):
        return self._started() > self._starts

    def _started(self):
        return self.log().count("Kafka Server started")
