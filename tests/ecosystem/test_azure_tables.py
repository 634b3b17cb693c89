"""An Iceberg table on Azurite, Microsoft's emulator, with a token that the catalog vends."""

import base64
import contextlib
import hashlib
import hmac
import subprocess
from urllib.parse import urlencode

import pytest
import requests
from pyiceberg.catalog.sql import SqlCatalog

from lakestream.tables.sink import Layout
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from tests.support.commits import NAME, ORDERS, commit, orders, outside
from tests.support.iceberg_catalogs import RestCatalogServer, json_server, serving
from tests.support.programs import cache_folder, system_program
from tests.support.servers import Server

pytestmark = pytest.mark.long

PACKAGE = "azurite@3.37.0"
ACCOUNT, KEY = "acme", b"a key for tests"
HOST = f"{ACCOUNT}.dfs.core.windows.net"


class Azurite(Server):
    def __init__(self):
        self._node, prefix = system_program("node"), cache_folder() / PACKAGE
        self._program = prefix / "node_modules/.bin/azurite-blob"
        if not self._program.exists():
            quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
            install = [system_program("npm"), "install", *quiet, "--prefix", prefix, PACKAGE]
            subprocess.run(install, check=True, capture_output=True)
        super().__init__()
        self.variables = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{base64.b64encode(KEY).decode()}"}

    def command(self):
        flags = "--disableTelemetry --skipApiVersionCheck --inMemoryPersistence --silent"
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        return [self._node, self._program, *flags.split(), *address]

    def answers(self):
        return self._gets(f"/{ACCOUNT}?comp=list&{sas_token()}")


def sas_token():
    """An account's shared access signature, as version 2019-12-12 defines it."""
    terms = {
        "sp": "rwdlac",
        "ss": "b",
        "srt": "sco",
        "se": "2100-01-01T00:00:00Z",
        "sv": "2019-12-12",
    }
    signed = "{}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(ACCOUNT, **terms)
    signature = base64.b64encode(hmac.digest(KEY, signed.encode(), hashlib.sha256))
    return urlencode({**terms, "sig": signature})


def test_a_vended_token_writes_reads_lists_and_deletes(tmp_path, caplog):
    with contextlib.ExitStack() as stack:
        at = f"127.0.0.1:{stack.enter_context(Azurite()).port}"
        container = f"http://{at}/{ACCOUNT}/lake?restype=container&{sas_token()}"
        requests.put(container, timeout=60).raise_for_status()
        emulator = {
            **{f"adls.{api}-storage-authority": at for api in ("blob", "dfs")},
            **{f"adls.{api}-storage-scheme": "http" for api in ("blob", "dfs")},
            # A wrong key: with no credential, Azure's library would ask the metadata service.
            "adls.account-key": "dW51c2Vk",
        }
        vended = {f"adls.sas-token.{HOST}": sas_token()}
        own = {
            "py-io-impl": "lakestream.tables.sinks.iceberg.files.CatalogFiles",
            **emulator,
            **vended,
        }
        uri, warehouse = f"sqlite:///{tmp_path}/rest.db", f"abfss://lake@{HOST}/tables"
        catalog = stack.enter_context(SqlCatalog("server", uri=uri, warehouse=warehouse, **own))
        server = RestCatalogServer(catalog)
        server.tokens.add("fixed")
        server.vended = vended
        port = stack.enter_context(serving(json_server(server.answer)))
        sink = IcebergSink(
            outside({"uri": f"http://127.0.0.1:{port}", "token": "fixed", **emulator})
        )
        stack.callback(sink.close)

        table = sink.create(NAME, ORDERS, Layout(key=("id",), max_snapshots=1), "claim")
        for note in "ab":
            commit(table, orders([1, 2], note))
        table.upkeep()

        assert "could not" not in caplog.text
        theirs = catalog.load_table((NAME.namespace, NAME.name))
        assert theirs.scan().to_arrow()["note"].to_pylist() == ["b", "b"]
        blobs = requests.get(f"{container}&comp=list", timeout=60).text
        assert blobs.count("<Name>tables/shop/orders/data/ls") == 1
