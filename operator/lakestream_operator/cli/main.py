"""The `lakestream` command: the operator's commands, followed by the engine's."""

from lakestream.cli.main import application, run
from lakestream_operator.cli import commands, operator

app = application(
    "Diskless Kafka whose topics are also lakehouse tables. Start with: lakestream demo",
    commands.register,
    operator.register,
)


def main() -> None:
    run(app, "lakestream")
