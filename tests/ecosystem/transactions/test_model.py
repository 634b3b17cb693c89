"""Spin checks every interleaving of the model of commit and abort, and finds the planted faults."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import system_program


def check(folder, *flags):
    def run(*command):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout

    shutil.copy(Path(__file__).with_name("protocol.pml"), folder)
    run(system_program("spin"), *flags, "-a", "protocol.pml")
    run(system_program("gcc"), "-DSAFETY", "-o", "pan", "pan.c")
    return run("./pan", "-w18")


def test_the_protocol_shows_readers_only_whole_committed_transactions(tmp_path):
    report = check(tmp_path)
    assert "errors: 0" in report, report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report


@pytest.mark.parametrize("fault", ["NO_EPOCH_CHECK", "EARLY_RELEASE", "ENTRIES_FIRST"])
def test_the_model_fails_with_a_fault(tmp_path, fault):
    assert "assertion violated" in check(tmp_path, f"-D{fault}").partition("(Spin Version")[0]
