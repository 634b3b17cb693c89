"""Spark with Iceberg's Java runtime, as another engine on the same tables.

It takes a while to start, so the tests of a file share one JVM, which listens only on loopback.
"""

import json
import subprocess
from pathlib import Path

from tests.support.jvm import java

ARTIFACTS = (
    "org.apache.spark:spark-sql_2.13:4.1.4",
    "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0",
    "org.xerial:sqlite-jdbc:3.50.3.0",
)
KAFKA_CONNECTOR = "org.apache.spark:spark-sql-kafka-0-10_2.13:4.1.4"
ON_LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
_OPENED = ("java.lang", "java.lang.invoke", "java.net", "java.nio", "java.util", "sun.nio.ch")
_SETTINGS = {
    "master": "local[1]",
    "app.name": "tests",
    "driver.host": "127.0.0.1",
    "driver.bindAddress": "127.0.0.1",
    "ui.enabled": "false",
    "log.level": "WARN",
    "sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    "sql.session.timeZone": "UTC",
    "sql.shuffle.partitions": "1",
    "sql.codegen.wholeStage": "false",
}


def command(folder, *program, artifacts=(), settings=None):
    """Runs a Java source file with Spark. Its environment must be `ON_LOOPBACK`."""
    return java(
        (*ARTIFACTS, *artifacts),
        *(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in (*_OPENED, "sun.util.calendar")),
        *(f"-Dspark.{name}={value}" for name, value in (_SETTINGS | (settings or {})).items()),
        f"-Djava.io.tmpdir={folder}",
        *program,
        heap="1g",
    )


class SparkError(Exception):
    """Holds Java's stack trace."""


class Spark:
    def __init__(self, folder, artifacts=(), settings=None):
        """`artifacts` and `settings` are added to those for Iceberg."""
        self._log = folder / "spark.log"
        shell = Path(__file__).with_name("SparkShell.java")
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                command(folder, shell, artifacts=artifacts, settings=settings),
                cwd=folder,
                env=ON_LOOPBACK,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def attach(self, **properties):
        """Starts a session whose catalog `lake` has these Iceberg catalog properties."""
        catalog = "spark.sql.catalog.lake"
        settings = {f"{catalog}.{k}": v for k, v in {"cache-enabled": False, **properties}.items()}
        self._ask(settings={catalog: "org.apache.iceberg.spark.SparkCatalog", **settings})

    def sql(self, statement):
        """The result as JSON has it, a dict for each row: times are text, and binary is Base64."""
        return [json.loads(row) for row in self._ask(sql=statement)]

    def column(self, query):
        return [value for row in self.sql(query) for value in row.values()]

    def delete_by_equality(self, table, column, value):
        """Commits an equality delete as Flink does, with Iceberg's library. SQL writes none."""
        self._ask(table=table, column=column, value=value)

    def _ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"Spark exited:\n{self._log.read_text()[-3000:]}"
        answer = json.loads(line)
        if "error" in answer:
            lines = answer["error"].splitlines()
            raise SparkError("\n".join(lines[:8] + [x for x in lines if x.startswith("Caused")]))
        return answer["rows"]
