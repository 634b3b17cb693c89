"""The `lakestream` command: the operator's commands, followed by the engine's."""

import typer

from lakestream.cli.main import application, run
from lakestream_operator.cli.commands import demo, dev, show, status, validate
from lakestream_operator.cli.operator import operator


def _register(app: typer.Typer) -> None:
    for command in (demo, dev, validate, status, show, operator):
        app.command()(command)


app = application(
    "Diskless Kafka whose topics are also lakehouse tables. Start with: lakestream demo", _register
)


def main() -> None:
    run(app, "lakestream")
