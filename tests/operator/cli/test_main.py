"""How the `lakestream` command fails: in one line, and never with a traceback."""

import json
import os
import socket
import subprocess

import pytest

from tests.support.manifests import ROOT
from tests.support.shell import COMMAND

pytestmark = pytest.mark.timeout(1200)

QUICKSTART = ROOT / "examples/quickstart"


def test_expected_failures_are_one_line(shell):
    with socket.create_server(("127.0.0.1", shell.ports["kafka"])):
        assert "choose another --kafka-port" in shell.failure(
            "dev", *shell.port_flags, "--data-dir=busy"
        )
    assert "holds no cluster" in shell.failure("status", "--data-dir=absent")
    assert "cannot use the kubeconfig" in shell.failure("show", "orders")
    assert not (shell.folder / "absent").exists()
    empty = "--metadata=sqlite:///empty.db", "--storage=file://empty"
    assert "must be http://HOST" in shell.failure("compactor", *empty, "--schema-registry-url=nope")
    assert "needs --external-port" in shell.failure(
        "broker", "--id=0", *empty, "--external-address=localhost:1"
    )


def test_recover_does_not_call_two_empty_stores_a_pair(shell):
    stores = "--metadata=sqlite:///empty.db", "--storage=file://empty"
    assert "there is no database at empty.db" in shell.failure("recover", *stores)
    assert list(shell.folder.iterdir()) == []
    (shell.folder / "empty.db").touch()
    assert "holds no cluster" in shell.failure("recover", *stores)


def test_a_json_log_ends_in_json(shell):
    stores = "--metadata=sqlite:///lake.db", "--storage=nowhere"
    line = json.loads(shell.failure("gc", *stores, "--metrics-port=0", "--log-format=json"))
    assert line["level"] == "error"
    assert "storage URL" in line["message"]


def test_output_that_cannot_be_written_is_a_failure_and_no_traceback(shell):
    def validate(output):
        command = [*COMMAND, "validate", "-f", QUICKSTART]
        buffered = shell.environment | {"PYTHONUNBUFFERED": ""}
        done = subprocess.run(
            command, stdout=output, stderr=subprocess.PIPE, env=buffered, text=True
        )
        return done.returncode, done.stderr

    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as unread, open("/dev/full", "w") as full:
        assert validate(unread) == (1, "")
        assert validate(full) == (1, "lakestream: [Errno 28] No space left on device\n")
