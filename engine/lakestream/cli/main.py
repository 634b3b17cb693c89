"""Builds and runs the command line, for `python -m lakestream` and for the `lakestream` script.

A command imports what it needs only when it runs, so that `--help` and the roles start fast.
"""

import atexit
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from lakestream.api.errors import LakestreamError
from lakestream.cli import repair, roles
from lakestream.cli.failure import printable
from lakestream.runtime.logging import log_last_words


def application(description: str, *others: Callable[[typer.Typer], None]) -> typer.Typer:
    """Returns the engine's commands, listed after those that `others` register."""
    app = typer.Typer(
        help=description,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They print local variables, and those hold secrets.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for register in others:
        register(app)
    commands = roles.broker, roles.compactor, roles.mirror, roles.gc, repair.verify, repair.recover
    for command in commands:
        app.command()(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("lakestream-operator"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def run(app: typer.Typer, program: str) -> None:
    """Runs the command in `sys.argv`. An expected failure is one line, and exit code 1."""
    codes: list[int] = []
    atexit.register(_exit_before_teardown, codes)  # Now, so that the command's handlers run first.
    try:
        _run(app, program)
    except SystemExit as ended:
        if isinstance(ended.code, int):
            codes.append(ended.code)
        raise


def _exit_before_teardown(codes: list[int]) -> None:
    """A native thread, such as one of obstore's, aborts the process if it then asks for the GIL."""
    if codes:
        os._exit(codes[0])


def _run(app: typer.Typer, program: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A locale may lack a user's letters. A write that fails must fail here, not at the exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name=program)
    except (LakestreamError, OSError) as error:  # Such as a full disk, or another user's file.
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        log_last_words(printable(" ".join(cause.split())))
        sys.exit(1)
    finally:
        try:
            print(end="", flush=True)
        except OSError:  # Nobody reads it, as after `| head`. Python would complain as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
