"""`python -m lakestream`: the engine's commands, without the operator."""

import re
import subprocess
import sys

import pytest
import typer

from lakestream.cli import roles
from lakestream.cli.main import application
from lakestream.roles import settings

COMMANDS = ["broker", "compactor", "mirror", "gc", "verify", "recover"]
HEAVY = {"aiohttp", "sqlalchemy", "pyarrow", "obstore"}


def python(*arguments):
    """Returns the ended process, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return ended, set(re.findall(r"^import time:.*\| +(\w+)", ended.stderr, re.MULTILINE))


def test_help_lists_the_engines_commands_and_loads_nothing_heavy():
    ended, imported = python("-m", "lakestream", "--help")
    assert re.findall(r"^  (\w+)  ", ended.stdout.partition("Commands:")[2], re.M) == COMMANDS
    assert "typer" in imported
    assert not imported & {"lakestream_operator", *HEAVY}


def test_the_settings_load_nothing_heavy():
    ended, imported = python("-c", "import lakestream.roles.settings")
    assert (ended.returncode, imported & HEAVY) == (0, set())


async def test_a_command_runs_without_the_operator(embedded_engine, embedded_stores):
    stores = "--metadata", embedded_stores.metadata, "--storage", embedded_stores.storage
    ended, imported = python("-m", "lakestream", "verify", *stores)
    assert (ended.returncode, ended.stdout) == (0, "No damage. Partitions checked: 0.\n")
    assert "lakestream_operator" not in imported


def test_a_command_ends_after_its_exit_handlers_and_before_the_interpreters_teardown():
    program = """
import atexit, os, typer
from lakestream.cli.main import run
class Witness:
    def __del__(self, write=os.write):
        write(1, b"torn down")
witness, app = Witness(), typer.Typer()
@app.command()
def fail():
    atexit.register(print, "handled")
    raise typer.Exit(3)
run(app, "program")
"""
    ended, _ = python("-c", program)
    assert (ended.returncode, ended.stdout) == (3, "handled\n")


@pytest.mark.parametrize("program", ["lakestream", "lakestream_operator"])
def test_both_programs_report_a_failure_in_one_line(program):
    ended, _ = python("-m", program, "gc", "--metadata", "m", "--storage", "s", "--interval", "0s")
    said = [line for line in ended.stderr.splitlines() if not line.startswith("import time:")]
    assert said == ["lakestream: --interval is 0s; it must be from 1ms to 365d"]
    assert ended.returncode == 1


@pytest.mark.parametrize(
    ("command", "role_settings"),
    [
        (["broker", "--id", "0"], settings.BrokerSettings()),
        (["compactor"], settings.CompactorSettings()),
        (["gc"], settings.GcSettings()),
    ],
)
def test_flags_that_are_left_out_give_the_default_settings(monkeypatch, command, role_settings):
    started = []
    monkeypatch.setattr(roles, "_run", lambda *given: started.append(given))
    monkeypatch.setattr(f"lakestream.roles.{command[0]}.running_{command[0]}", lambda *given: given)
    typer.main.get_command(application(""))(
        [*command, "--metadata", "m", "--storage", "s"], standalone_mode=False
    )
    ((role, process),) = started
    assert process == settings.ProcessSettings("m", "s")
    assert role(None)[1] == role_settings


def test_a_broker_loads_nothing_that_only_tables_need():
    ended, imported = python("-c", "import lakestream.cli.main, lakestream.roles.broker")
    assert ended.returncode == 0
    assert not imported & {"pyiceberg", "deltalake", "clickhouse_connect", "pyruhvro", "ptars"}
