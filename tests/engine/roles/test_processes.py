"""Real processes on PostgreSQL and MinIO over TLS: what they trust, and what they tell."""

import base64
import contextlib
import http.server
import json
import signal
import ssl
import subprocess
import threading

import msgspec
import psutil
import pytest
import requests

from lakestream.api import admin
from lakestream.api.errors import StoreUnavailable
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.records import Record
from lakestream.api.streams import SchemaType, Stream, StreamSchema
from lakestream.metadata.store import MetadataStore
from lakestream.records import batches
from tests.support.brokers import ADMIN_TOKEN, BrokerProcess
from tests.support.security import Authority, log_in, try_login, user
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire


@pytest.fixture(scope="module")
def database(authority):
    with Postgres(tls=authority.issue(), settings={"log_statement": "all"}) as server:
        yield server


@pytest.fixture(scope="module")
def bucket(authority):
    with Minio(tls=authority.issue(), ca_file=authority.file) as server:
        yield server.new_bucket()


@pytest.fixture
def stores(database, bucket, request):
    url = f"{database.new_database()}?sslmode=verify-full"
    return Stores(url, f"{bucket.url}/{request.node.originalname}", bucket.environment)


class CompactorProcess(BrokerProcess):
    def command(self):
        return [super().command()[0], "compactor"]


@pytest.mark.parametrize(
    ("query", "encrypted"),
    [
        ("sslmode=disable", False),
        ("sslmode=prefer", True),
        ("sslmode=require", True),
        ("sslmode=verify-full&sslrootcert={ours}", True),
        ("sslmode=verify-full&sslrootcert={theirs}", None),
        ("sslmode=verify-ca&sslrootcert={theirs}", None),
        ("sslmode=verify-ca&sslrootcert={ours}&hostaddr=127.0.0.1&host=other", True),
        ("sslmode=verify-full&sslrootcert={ours}&hostaddr=127.0.0.1&host=other", None),
    ],
)
async def test_sslmode_means_what_it_means_to_libpq(
    database, authority, tmp_path, query, encrypted
):
    query = query.format(ours=authority.file, theirs=Authority(tmp_path, "theirs").file)
    store = MetadataStore(f"{database.url()}?{query}")
    own = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    refusal = pytest.raises(StoreUnavailable, match="certificate")
    with refusal if encrypted is None else contextlib.nullcontext():
        assert await store.read(lambda c: c.exec_driver_sql(own).scalar()) is encrypted
    await store.aclose()


@pytest.mark.parametrize("untrusted", ["database", "bucket"])
def test_a_store_with_an_unknown_certificate_stops_the_role(stores, tmp_path, untrusted):
    Authority(tmp_path, "theirs")
    url = stores.metadata.replace("verify-full", "require") if untrusted == "bucket" else None
    broker = BrokerProcess(stores, TRUSTED_CAS=tmp_path, METADATA=url or stores.metadata)
    with contextlib.closing(broker):
        ended = subprocess.run(
            broker.command(), env=broker.variables, capture_output=True, text=True, timeout=240
        )
    assert ended.returncode == 1
    assert "certificate" in ended.stderr.splitlines()[-1].lower()
    assert Postgres.password not in ended.stderr
    assert Minio.secret_key not in ended.stderr


class Echo(http.server.BaseHTTPRequestHandler):
    """A catalog and a registry that refuse every request, and quote it."""

    def do_GET(self):
        self.server.credentials.add(self.headers["Authorization"])
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        error = {"message": f"denied: {self.headers['Authorization']}", "type": "E", "code": 403}
        body = json.dumps({"error": error}).encode()
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def echo(authority, tmp_path):
    """Only `trustedCAs` vouches for it."""
    folder, tls = authority.issue_into(tmp_path / "echo"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket = tls.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        server.url, server.credentials = f"https://127.0.0.1:{server.server_port}", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_trusted_cas_reach_every_peer_and_no_secret_shows(
    stores, database, authority, echo, tmp_path
):
    password, mistyped, catalog_token, registry_password = markers = [
        f"marker-{what}-3f9c" for what in ("password", "mistyped", "catalog", "registry")
    ]
    tls_dir = authority.issue_into(tmp_path / "tls")
    markers += [ADMIN_TOKEN, Postgres.password, Minio.secret_key]
    markers += [(tls_dir / "tls.key").read_text().splitlines()[2]]
    markers += [base64.b64encode(f"shop.app:{password}".encode()).decode()]
    (tmp_path / "lake.json").write_text(json.dumps({"token": catalog_token}))
    shared = {
        "TRUSTED_CAS": authority.file.parent,
        "SCHEMA_REGISTRY_URL": echo.url,
        "SCHEMA_REGISTRY_USERNAME": "lakestream",
        "SCHEMA_REGISTRY_PASSWORD": registry_password,
    }
    markers += [
        registry_login := base64.b64encode(f"lakestream:{registry_password}".encode()).decode()
    ]
    connection = {"type": "rest", "uri": echo.url}
    policy = MaterializationPolicy("lake")
    changes = [
        admin.SetUser("shop.app", user("shop.app", password=password)),
        admin.SetTableCatalog("lake", TableCatalog("lake", "ICEBERG", connection, {}, ("token",))),
        admin.SetStream(Stream("shop", "", topic="orders", policy=policy), 1),
    ]
    seen = {}
    with (
        BrokerProcess(stores, TLS_DIR=tls_dir, AUTHENTICATION="SCRAM-SHA-512", **shared) as broker,
        CompactorProcess(stores, INTERVAL="100ms", CATALOG_SECRETS=tmp_path, **shared) as compactor,
    ):

        def ask(method, path, token=None, **options):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            url = f"https://127.0.0.1:{broker.http_port}{path}"
            options |= {"verify": authority.file, "timeout": DEADLINE}
            answer = requests.request(method, url, headers=headers, **options)
            seen[f"{method} {path} {answer.status_code}"] = answer.text
            return answer

        def connect():
            return Wire(broker.address, tls=authority.client_context())

        body = msgspec.json.encode(admin.ApplyRequest(changes))
        assert "refusals" not in ask("POST", "/v1/apply", ADMIN_TOKEN, data=body).json()
        with connect() as wire:
            log_in(wire, "shop.app", password)
            assert wire.produce("orders", batches.encode([Record(b"x")])).error_code == 0
        for name, guess in (("shop.app", mistyped), (password, "swapped fields")):
            with connect() as wire:
                assert try_login(wire, name, guess)[1].error_code
            assert ask("GET", "/iceberg/v1/config", auth=(name, guess)).status_code == 401
        assert ask("GET", "/v1/status", mistyped).status_code == 401
        assert ask("GET", "/iceberg/v1/namespaces", auth=("shop.app", password)).ok
        until(lambda: "denied" in ask("GET", "/v1/state", ADMIN_TOKEN).text)
        schema = StreamSchema(SchemaType.AVRO, '"string"')
        declared = admin.SetStream(Stream("shop", "", topic="typed", schema=schema), 1)
        body = msgspec.json.encode(admin.ApplyRequest([declared]))
        until(lambda: "403" in ask("POST", "/v1/apply", ADMIN_TOKEN, data=body).text)
        assert {f"Bearer {catalog_token}", f"Basic {registry_login}"} <= echo.credentials
        ask("GET", "/v1/status", ADMIN_TOKEN)
        with database.down():
            assert ask("GET", "/v1/status", ADMIN_TOKEN).status_code == 503
        for role in (broker, compactor):
            name = role.command()[1]
            seen[f"{name}'s metrics"] = role.get("/metrics")
            seen[f"{name}'s command line"] = " ".join(psutil.Process(role.process.pid).cmdline())
            role.end(signal.SIGTERM)
            seen[f"{name}'s log"] = role.log()
    assert "Refused a kafka login as shop.app" in seen["broker's log"]
    # The server logs every statement with its parameters: all that the store was ever sent.
    seen["the metadata store"] = database.log()
    assert echo.url in database.log() or echo.url.encode().hex() in database.log()
    spellings = [spelled for marker in markers for spelled in (marker, marker.encode().hex())]
    assert [(where, m) for where, text in seen.items() for m in spellings if m in text] == []
