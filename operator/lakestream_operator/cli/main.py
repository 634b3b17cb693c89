"""The `lakestream` command. A command imports what it needs when it runs, so roles start fast."""

import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from lakestream.api.errors import LakestreamError
from lakestream.cli import repair, roles
from lakestream.cli.failure import printable
from lakestream.runtime.logging import log_last_words
from lakestream_operator.cli import commands, operator

app = typer.Typer(
    help="Diskless Kafka whose topics are also lakehouse tables. Start with: lakestream demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and those hold secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (commands, operator, roles, repair):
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
        # A locale may lack a user's letters. A write that fails must fail here, not at the exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="lakestream")
    except LakestreamError as failure:
        _fail(str(failure))
    except OSError as error:  # A full disk, or a file of another user's.
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    finally:
        _drop_unwritable_output()


def _fail(cause: str) -> NoReturn:
    log_last_words(printable(" ".join(cause.split())))
    sys.exit(1)


def _drop_unwritable_output() -> None:
    """Python would complain of it as it exits, for example after `| head`."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
