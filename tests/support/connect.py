"""A Kafka Connect worker in distributed mode, with one of Debezium's connectors.

with Postgres(settings=LOGICAL) as source, ConnectWorker(broker.address) as worker:
    worker.run_connector("shop", debezium_postgres(source))
"""

import http.client
import json

from tests.support.jvm import KAFKA, java
from tests.support.servers import Server
from tests.support.waiting import until

LOGICAL = {"wal_level": "logical"}  # What Debezium needs of PostgreSQL.
PATIENCE = 240

# Of Debezium, and of Connect. Debezium 3.6 needs a class that Kafka 4.4 no longer has.
_VERSIONS = {
    "postgres": ("3.7.1.Final", KAFKA),
    "mysql": ("3.7.1.Final", KAFKA),
    "mongodb": ("3.6.1.Final", "4.3.2"),
}


def connect_artifacts(connector):
    debezium, kafka = _VERSIONS[connector]
    return (
        *(f"org.apache.kafka:connect-{name}:{kafka}" for name in ("runtime", "json", "transforms")),
        f"io.debezium:debezium-connector-{connector}:{debezium}",
        "org.slf4j:slf4j-api:2.0.17",
        "org.slf4j:slf4j-simple:2.0.17",
    )


def debezium_postgres(server, database="postgres", prefix="pg"):
    """The least configuration. The table public.orders goes to the topic <prefix>.public.orders."""
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "topic.prefix": prefix,
        # Connect makes the topics that are missing, with the broker's defaults.
        "topic.creation.default.partitions": "-1",
        "topic.creation.default.replication.factor": "-1",
        "database.hostname": "127.0.0.1",
        "database.port": str(server.port),
        "database.user": server.user,
        "database.password": server.password,
        "database.dbname": database,
    }


class ConnectWorker(Server):
    """`settings` are further worker properties. The clients in it have their defaults."""

    def __init__(
        self,
        bootstrap,
        *,
        connector="postgres",
        group="connect-cluster",
        config_topic="connect-configs",
        offset_topic="connect-offsets",
        status_topic="connect-status",
        settings=None,
    ):
        super().__init__()
        self.variables = {"LC_ALL": "C.UTF-8"}  # As the guide asks for MySQL.
        self._artifacts = connect_artifacts(connector)
        properties = {
            "bootstrap.servers": bootstrap,
            "group.id": group,
            "config.storage.topic": config_topic,
            "offset.storage.topic": offset_topic,
            "status.storage.topic": status_topic,
            "key.converter": "org.apache.kafka.connect.json.JsonConverter",
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
            "listeners": f"http://127.0.0.1:{self.port}",
            # Finds the same plugins as the default, without reading every class at the start.
            "plugin.discovery": "service_load",
            **(settings or {}),
        }
        lines = (f"{name}={value}\n" for name, value in properties.items())
        (self.folder / "worker.properties").write_text("".join(lines))

    def command(self):
        main = "org.apache.kafka.connect.cli.ConnectDistributed"
        return java(self._artifacts, main, "worker.properties")

    def answers(self):
        return self._gets("/health")

    def rest(self, method, path, body=None):
        """The answer of Connect's REST API, which must be a success."""
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            client.request(
                method, path, body and json.dumps(body), {"Content-Type": "application/json"}
            )
            response = client.getresponse()
            text = response.read().decode()
        finally:
            client.close()
        assert response.status < 300, f"{method} {path}: {response.status} {text}"
        return json.loads(text) if text else None

    def run_connector(self, name, config):
        """Creates or changes a connector, and waits until its tasks run."""
        self.rest("PUT", f"/connectors/{name}/config", config)
        until(lambda: self.is_running(name), timeout=PATIENCE, what=f"the connector {name}")

    def is_running(self, name):
        """Raises if the connector or one of its tasks has failed."""
        status = self.rest("GET", f"/connectors/{name}/status")
        parts = [status["connector"], *status["tasks"]]
        for part in parts:
            if part["state"] == "FAILED":
                raise RuntimeError(f"the connector {name} failed:\n{part['trace']}")
        return bool(status["tasks"]) and all(part["state"] == "RUNNING" for part in parts)
