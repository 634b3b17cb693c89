"""Someone who follows docs/start/quickstart.md, typing what the page shows."""

import contextlib
import os
import signal
import subprocess

from tests.support.kubernetes import run
from tests.support.manifests import ROOT
from tests.support.manual import blocks

PAGE = ROOT / "docs/start/quickstart.md"


class Reader:
    def __init__(self, context, folder):
        """The page's commands use the current context, so they get a kubeconfig with no other."""
        only = run("kubectl", "config", "view", "--context", context, "--minify", "--flatten")
        (kubeconfig := folder / "kubeconfig").write_text(only.stdout)
        self._options = {"cwd": ROOT, "env": os.environ | {"KUBECONFIG": str(kubeconfig)}}

    def type(self, commands):
        return run("bash", "-euo", "pipefail", "-c", commands, **self._options).stdout

    @contextlib.contextmanager
    def forwarding(self, commands):
        """Leaves a block of `kubectl port-forward ... &` running."""
        script = ["bash", "-c", f"{commands}wait"]
        with subprocess.Popen(
            script, stdout=subprocess.PIPE, text=True, start_new_session=True, **self._options
        ) as shell:
            try:
                ports = {word for word in commands.split() if word.isdigit()}
                while ports:
                    line = shell.stdout.readline()
                    assert line, f"nothing forwards {ports}"
                    ports -= {port for port in ports if f"from 127.0.0.1:{port} " in line}
                yield
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
                shell.stdout.read()  # Until every kubectl has gone, and its ports are free.


def steps(heading, language="sh"):
    return blocks(PAGE, language, heading)
