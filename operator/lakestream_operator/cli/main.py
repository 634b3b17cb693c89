"""The `lakestream` command: the operator's commands, followed by the engine's."""

import typer

from lakestream.cli.main import application, run
from lakestream_operator.cli.commands import (
    demo,
    dev,
    list_dead_letters,
    redrive_dead_letters,
    show,
    status,
    validate,
)
from lakestream_operator.cli.importing import importers
from lakestream_operator.cli.operator import operator


def _register(app: typer.Typer) -> None:
    for command in (demo, dev, validate, status, show, operator):
        app.command()(command)
    letters = typer.Typer(
        help="""List and retry the records that a table refused.

        \b
        Examples:
          lakestream dead-letters list orders
          lakestream dead-letters redrive orders
        """,
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    letters.command("list")(list_dead_letters)
    letters.command("redrive")(redrive_dead_letters)
    app.add_typer(letters, name="dead-letters")
    app.add_typer(importers, name="import")


app = application(
    "Diskless Kafka whose topics are also lakehouse tables. Start with: lakestream demo", _register
)


def main() -> None:
    run(app, "lakestream")
