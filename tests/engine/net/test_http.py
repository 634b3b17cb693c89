import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "name",
    ["StreamReader.total_bytes", "web.RequestHandler.pause_writing", "http.HttpProcessingError"],
)
def test_the_import_names_an_internal_that_aiohttp_no_longer_has(name):
    gone = name.replace("web.RequestHandler", "base_protocol.BaseProtocol")
    script = f"import aiohttp.web; del aiohttp.{gone}; import lakestream.net.http"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_line = ended.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: Lakestream needs aiohttp")
    assert name.rpartition(".")[2] in last_line
