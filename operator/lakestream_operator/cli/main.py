"""The `lakestream` command. A command imports what it needs when it runs, so roles start fast."""

import io
import sys
from typing import Annotated

import typer

from lakestream.api.errors import LakestreamError
from lakestream_operator.cli import commands, operator, roles, stores

app = typer.Typer(
    help="Diskless Kafka whose topics are also lakehouse tables. Start with: lakestream demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and those hold secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (commands, operator, roles, stores):
    module.register(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("lakestream-operator"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For locales that lack a user's letters.
    try:
        app(prog_name="lakestream")
    except LakestreamError as failure:
        sys.exit(f"lakestream: {' '.join(str(failure).split())}")
