"""The `lakestream` command, run as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support.waiting import free_port, until

COMMAND = [sys.executable, "-m", "lakestream_operator"]


class Shell:
    """Runs `lakestream` in an empty folder, with no kubeconfig, as a new user would."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {"KUBECONFIG": str(folder / "no-kubeconfig")}
        self.ports = {name: free_port() for name in ("kafka", "http", "metrics")}
        self.port_flags = [f"--{name}-port={port}" for name, port in self.ports.items()]
        self.bootstrap = f"127.0.0.1:{self.ports['kafka']}"

    def run(self, *arguments):
        return subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def output(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def failure(self, *arguments):
        """The one line that an expected failure prints."""
        done = self.run(*arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
        return done.stderr

    @contextlib.contextmanager
    def started(self, *arguments):
        """Yields the process and a reader of its output, and ends it with Ctrl-C."""
        log = self.folder / f"{arguments[0]}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                cwd=self.folder,
                env=self.environment,
                stdout=output,
                stderr=output,
                # A suite that runs as a background job would hand down an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        try:
            yield process, log.read_text
            process.send_signal(signal.SIGINT)
            process.wait(120)
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.wait()
            print(log.read_text())

    @contextlib.contextmanager
    def dev(self, *arguments):
        with self.started("dev", *self.port_flags, *arguments) as (process, log):
            until(lambda: "is ready." in log() or process.poll() is not None, timeout=120)
            assert process.poll() is None
            yield log
        assert process.returncode == 0
