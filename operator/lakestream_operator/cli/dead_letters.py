"""`lakestream dead-letters` lists a table's dead letters, and has a compactor try them again."""

import sys
import time

import typer

from lakestream.api.admin import RedriveAsked
from lakestream.api.errors import LakestreamError
from lakestream.api.status import NO_COMPACTOR, MaterializationState, MaterializationStatus
from lakestream.cli import display
from lakestream.cli.failure import Failure, printable
from lakestream_operator.cli.status import Target, json_of

_POLL_SECONDS = 1
_PATIENCE = 60  # Polls in a row that may fail, as they do while pods are replaced.
_STOPPED = (MaterializationState.SUSPENDED, MaterializationState.PAUSED)
_STOPPED_POLLS = 10  # The status may be from before the edit that lets the table go on.


def print_reasons(target: Target, stream: str, table: str, *, as_json: bool) -> None:
    with display.waiting(f"Reading the dead letters of {stream}"):
        letters = target.dead_letters(stream, table)
    if as_json:
        print(json_of(letters, 2))
    else:
        display.console().print(display.dead_letters_view(letters))


def redrive(
    target: Target, stream: str, table: str, *, confirmed: bool, wait: bool, as_json: bool
) -> None:
    if not confirmed:
        if not sys.stdin.isatty():
            raise Failure(f"this writes to the table of {stream}; give --yes to go ahead")
        question = (
            f"Try the dead letters of {stream} again, and write those that pass to its table?"
        )
        typer.confirm(printable(question), abort=True, err=True)
    asked = target.redrive(stream, table)
    if not wait:
        print(json_of(asked, 2) if as_json else "Asked for; lakestream status shows its progress.")
        return
    with display.waiting(f"Trying the dead letters of {stream} again"):
        status = _outcome(target, asked)
    assert status.redrive is not None
    if status.redrive.failure:
        raise Failure(status.redrive.failure)
    print(json_of(status.redrive, 2) if as_json else display.redrive_note(status.redrive))


def _outcome(target: Target, asked: RedriveAsked) -> MaterializationStatus:
    failures = stops = 0
    while True:
        try:
            streams, failures = target.overview().streams, 0
        except LakestreamError:
            if (failures := failures + 1) >= _PATIENCE:
                raise
        else:
            ours = (s for s in streams if (s.namespace, s.name) == (asked.namespace, asked.name))
            name = asked.policy_name
            tables = (s.additional.get(name) if name else s.materialization for s in ours)
            if (status := next(tables, None)) is None:
                raise Failure(f"{asked.name} no longer has a table")
            if status.redrive and status.redrive.request >= asked.request and status.redrive.done:
                return status
            stuck = status.state in _STOPPED or status.state == MaterializationState.DEGRADED
            stops = stops + 1 if stuck else 0
            hopeless = status.state in _STOPPED or NO_COMPACTOR in status.message
            if stops >= (_STOPPED_POLLS if hopeless else _PATIENCE):
                raise Failure(
                    f"the redrive waits until table {status.table} goes on; it is {status.state}"
                    + (f": {status.message}" if status.message else "")
                )
        time.sleep(_POLL_SECONDS)
