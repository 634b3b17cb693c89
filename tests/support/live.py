"""A Kubernetes cluster that runs pods, for the end-to-end tests."""

import contextlib
import json
import subprocess
import threading

import boto3

from lakestream_operator.plan.workloads.naming import values_of
from tests.support.bodies import ready_condition
from tests.support.kubernetes import as_list, namespace, run
from tests.support.waiting import until

QUICKSTART = "lakestream"
PATIENCE = 300


class Namespace:
    def __init__(self, context, name):
        self.context, self.name = context, name
        self._kubectl = ("kubectl", "--context", context, "--namespace", name)

    def kubectl(self, *arguments, **options):
        return run(*self._kubectl, *arguments, **options).stdout

    def create(self):
        self.apply(namespace(self.name, **{"pod-security.kubernetes.io/enforce": "restricted"}))
        self.admit_tests()
        return self

    def admit_tests(self):
        """The tests' clients run outside the cluster, which a NetworkPolicy would keep out."""
        spec = {"podSelector": {}, "ingress": [{}]}
        kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        self.apply(kind | {"metadata": {"name": "e2e"}, "spec": spec})

    def apply(self, *bodies):
        """Puts every object in this namespace."""
        moved = [
            body | {"metadata": body["metadata"] | {"namespace": self.name}} for body in bodies
        ]
        self.kubectl("apply", "-f", "-", input=as_list(*moved))

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def values(self, secret):
        return {k: v.decode() for k, v in values_of(self.get("secret", secret)).items()}

    def pods(self, cluster="demo"):
        """The uid of each of a cluster's pods that is not on its way out, by name."""
        found = self.get("pods", "-l", f"app.kubernetes.io/instance={cluster}")["items"]
        staying = (pod["metadata"] for pod in found if "deletionTimestamp" not in pod["metadata"])
        return {pod["name"]: pod["uid"] for pod in staying}

    def wait(self, resource, check, what):
        def reached():
            body = self.get(resource)
            assert check(body), body["status"]
            return body

        return until(reached, timeout=PATIENCE, what=f"{resource} {what}", pause=1)

    def ready(self, resource):
        return self.wait(resource, lambda b: ready_condition(b).get("status") == "True", "Ready")

    def says(self, resource, words):
        self.wait(resource, lambda body: words in ready_condition(body).get("message", ""), words)

    def replaced(self, before, cluster="demo"):
        """Waits until none of the pods in `before` is left, and their successors are ready."""

        def done():
            now = self.pods(cluster)
            assert len(now) == len(before) and not set(now.values()) & set(before.values()), now
            return True

        until(done, timeout=PATIENCE, what="new pods", pause=1)
        self.kubectl(
            "wait",
            "--for=condition=Ready",
            f"--timeout={PATIENCE}s",
            *(f"pod/{name}" for name in self.pods(cluster)),
        )
        self.ready(f"lsc/{cluster}")

    @contextlib.contextmanager
    def port_forward(self, target, port):
        command = [*self._kubectl, "port-forward", "--address=127.0.0.1", target, str(port)]
        listening, stop = threading.Event(), threading.Event()

        def forward():
            # kubectl ends the whole tunnel when one of its connections is reset.
            while not stop.is_set():
                with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                    if process.stdout.readline().startswith("Forwarding from"):
                        listening.set()
                    while not stop.wait(0.2) and process.poll() is None:
                        pass
                    process.terminate()

        thread = threading.Thread(target=forward)
        thread.start()
        try:
            assert listening.wait(PATIENCE)
            yield f"localhost:{port}"
        finally:
            stop.set()
            thread.join()

    def describe(self):
        """What a failed test prints."""
        parts = [self.kubectl("get", "pods,lakestream", "-o", "wide", check=False)]
        for pod in self.kubectl("get", "pods", "-o", "name", check=False).split():
            log = self.kubectl("logs", pod, "--all-containers", "--tail=25", check=False)
            parts.append(f"--- {pod}\n{log}")
        return "\n".join(parts)


class Quickstart(Namespace):
    """What kind/deploy.sh installs."""

    def __init__(self, context):
        super().__init__(context, QUICKSTART)
        self.bootstrap = f"demo-kafka.{QUICKSTART}.svc:9092"

    @property
    def s3(self):
        return self.values("s3") | {"AWS_ENDPOINT_URL": f"http://s3.{QUICKSTART}.svc:8333"}

    def s3_client(self):
        s3 = self.s3
        return boto3.client(
            "s3",
            endpoint_url=s3["AWS_ENDPOINT_URL"],
            aws_access_key_id=s3["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=s3["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
        )

    def sql(self, statement):
        psql = ("psql", "-U", "lakestream", "-h", "127.0.0.1", "-v", "ON_ERROR_STOP=1")
        password = f"PGPASSWORD={self.values('demo-db-app')['password']}"
        self.kubectl("exec", "-i", "demo-db-0", "--", "env", password, *psql, input=statement)

    def new_database(self, name):
        self.sql(f"CREATE DATABASE {name}")
        return f"{self.values('demo-db-app')['uri'].rpartition('/')[0]}/{name}"

    def stores(self, url):
        """The stores of another cluster, which needs the Secrets `s3` and `db`."""
        endpoint = {"endpoint": self.s3["AWS_ENDPOINT_URL"], "region": "us-east-1"}
        return {
            "objectStore": {"url": url, "credentialsSecretRef": {"name": "s3"}, **endpoint},
            "metadataStore": {"urlSecretRef": {"name": "db", "key": "uri"}},
        }
