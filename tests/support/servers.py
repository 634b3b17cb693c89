"""Real servers on loopback. Each is a context manager, and keeps its port and data over a restart.

with Postgres(tls=(certificate, key)) as server:
    url = server.new_database()
    server.stop()  # an outage
    server.start()
"""

import atexit
import contextlib
import http.client
import json
import os
import pwd
import secrets
import shutil
import signal
import ssl
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import program
from tests.support.waiting import free_port, until


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"lakestream-{type(self).__name__.lower()}-"))
        self.port = free_port()
        self.process = None
        self.run_as = {}
        self.variables = {}
        atexit.register(self.close)

    def command(self):
        raise NotImplementedError

    def answers(self):
        raise NotImplementedError

    def start(self):
        if self.process is not None:
            return self
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env={"PATH": os.defpath, "HOME": str(self.folder), **self.variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self.run_as,
            )
        until(self._is_up, timeout=240, what=f"{type(self).__name__} to start")
        return self

    def _is_up(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} exited:\n{self.log()[-3000:]}")
        return self.answers()

    def stop(self):
        if self.process is not None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _gets(self, path, *, tls=False, headers=None):
        if tls:
            # Only asks whether our own process is up; tests may give it a bad certificate.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            client = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=5, context=context)
        else:
            client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            client.request("GET", path, headers=headers or {})
            return client.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            client.close()


def _copy_pem(source, target):
    """`source` is a PEM file's path, or its bytes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source if isinstance(source, bytes) else Path(source).read_bytes())
    target.chmod(0o600)


class Postgres(Server):
    """`tls` is (certificate, key), as paths or bytes; `settings` are postgresql.conf entries."""

    user = "lakestream"
    password = "pg-test-password"
    stop_signal = signal.SIGINT

    def __init__(self, *, tls=None, settings=None):
        self.bin = program("postgres").parent
        super().__init__()
        self.settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "shared_buffers": "32MB",
            "fsync": "off",
            "jit": "off",
            "scram_iterations": 1,
        }
        (self.folder / "password").write_text(self.password)
        if tls:
            certificate, key = self.folder / "tls.crt", self.folder / "tls.key"
            _copy_pem(tls[0], certificate)
            _copy_pem(tls[1], key)
            self.settings |= {"ssl": "on", "ssl_cert_file": certificate, "ssl_key_file": key}
        self.settings |= settings or {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.run_as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, *self.folder.iterdir()):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        flags = f"-D data -U {self.user} -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        made = subprocess.run(
            [self.bin / "initdb", *flags.split(), "-c", "scram_iterations=1"],
            cwd=self.folder,
            env={"PATH": os.defpath, "TZ": "UTC"},
            capture_output=True,
            text=True,
            **self.run_as,
        )
        if made.returncode:
            raise RuntimeError(f"initdb failed:\n{made.stderr}")

    def command(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [self.bin / "postgres", "-D", "data", *settings]

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def answers(self):
        import psycopg

        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def execute(self, statement, database="postgres"):
        """Runs one statement outside a transaction, and returns its rows."""
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True, connect_timeout=60) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, template="template1"):
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")


class Minio(Server):
    """`tls` is (certificate, key), as paths or bytes; `ca_file` is what `client()` trusts."""

    access_key = "lakestream"
    secret_key = "s3-test-secret-key"
    region = "us-east-1"

    def __init__(self, *, tls=None, ca_file=None):
        self.binary = program("minio")
        super().__init__()
        self.tls = bool(tls)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.ca_file = ca_file
        self._client = None
        if tls:
            _copy_pem(tls[0], self.folder / "certs/public.crt")
            _copy_pem(tls[1], self.folder / "certs/private.key")
            self.ca_file = ca_file or self.folder / "certs/public.crt"
        self.variables = {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            # Smaller buffers, and no refusal of a folder on the root disk.
            "MINIO_CI_CD": "on",
        }

    def command(self):
        address = f"127.0.0.1:{self.port}"
        return [self.binary, "server", "data", "--quiet", "--address", address, "-S", "certs"]

    def answers(self):
        return self._gets("/minio/health/cluster", tls=self.tls)

    def client(self):
        """A boto3 client with the root keys."""
        import boto3

        self._client = self._client or boto3.session.Session().client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            region_name=self.region,
            verify=str(self.ca_file) if self.ca_file else None,
        )
        return self._client

    def new_bucket(self):
        from tests.support.stores import Bucket

        name = f"test-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return Bucket(name, self)


class Etcd(Server):
    def __init__(self):
        self.binary = program("etcd")
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"

    def command(self):
        return [
            self.binary,
            "--data-dir=data",
            "--unsafe-no-fsync",
            "--log-level=error",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster=default={self.peer_url}",
        ]

    def answers(self):
        return self._gets("/health")


class KubeApiServer(Server):
    """The API server alone, with RBAC: no controller manager, scheduler or kubelet."""

    def __init__(self, etcd):
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        self.binary = program("kube-apiserver")
        super().__init__()
        self.etcd = etcd
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = secrets.token_hex(16)
        self.ca_file = self.folder / "certs/apiserver.crt"
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        (self.folder / "accounts.key").write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self.kubeconfig = self.write_kubeconfig(self.token)

    def command(self):
        return [
            self.binary,
            f"--etcd-servers={self.etcd.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=lakestream-tests",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--enable-priority-and-fairness=false",
            "--profiling=false",
        ]

    def answers(self):
        return self._gets("/readyz", tls=True, headers={"Authorization": f"Bearer {self.token}"})

    def write_kubeconfig(self, token, *, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path
