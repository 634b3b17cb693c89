"""A cluster's fields reach a role as variables, and a misspelt one would be passed over."""

from datetime import UTC, datetime

import pytest
import typer.main
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lakestream.api.errors import MissingObject
from lakestream.objects import open_object_store
from lakestream_operator.cli.main import app
from lakestream_operator.plan.workloads import certificates
from lakestream_operator.plan.workloads.naming import Installation, key_of
from lakestream_operator.plan.workloads.planner import plan_workloads
from lakestream_operator.resources import parse
from tests.support.bodies import SECURE, STORES, store_secrets, stored_secret
from tests.support.manifests import cluster

NOW = datetime(2026, 1, 1, tzinfo=UTC)
EVERYTHING = STORES | {
    "objectStore": {"url": "s3://lake/demo", "externalEndpoint": "http://localhost:8333"},
    "trustedCAs": [{"secretKeyRef": {"name": "ca", "key": "ca.crt"}}],
    "broker": {"flushInterval": "1s", "flushSize": 1024, "inlineRate": 0},
    "compactor": {"interval": "5s"},
    "gc": {"interval": "2m", "gracePeriod": "3h"},
    "external": {"advertisedAddress": "kafka.example.com:443"},
    "security": SECURE,
    "recover": "ab12cd34-1",
    "takeOverFrom": "data/earlier",
    "schemaRegistry": {"url": "http://registry", "credentialsSecretRef": {"name": "registry"}},
}
OWNER = {"OWNER", "OWNER_UID", "TAKE_OVER_FROM", "METADATA_DIGEST"}
LOGIN = {"SCHEMA_REGISTRY_USERNAME", "SCHEMA_REGISTRY_PASSWORD"}


def set_variables(monkeypatch, role, spec):
    """As the kubelet would, but for the values that it looks up. Returns their names."""
    secrets = [
        *store_secrets(),
        stored_secret("registry", username="a", password="b"),
        stored_secret("ca", **certificates.authority({}, "test", NOW)),
    ]
    observed = {key_of(s): s | {"metadata": s["metadata"] | {"uid": "u"}} for s in secrets}
    body = cluster(**spec)
    body["metadata"]["uid"] = "u"
    plan = plan_workloads(parse(body), observed, Installation("image", "system"), NOW)
    (workload,) = (
        body
        for body in plan.objects
        if "template" in body.get("spec", {}) and key_of(body).name == f"demo-{role}"
    )
    variables = workload["spec"]["template"]["spec"]["containers"][0]["env"]
    for variable in variables:
        monkeypatch.setenv(variable["name"], variable.get("value", "looked-up"))
    return {variable["name"] for variable in variables}


@pytest.mark.parametrize(
    ("role", "expected", "without_a_flag"),
    [
        (
            "broker",
            {
                "flush_interval": "1s",
                "flush_size": "1024",
                "inline_rate": "0",
                "external_address": "kafka.example.com:443",
                "external_storage_endpoint": "http://localhost:8333",
                "authentication": "SCRAM-SHA-512",
                "tls_dir": "/etc/lakestream/tls",
                "schema_registry_url": "http://registry",
            },
            {*OWNER, "ADMIN_TOKEN", *LOGIN},
        ),
        (
            "compactor",
            {"interval": "5s", "schema_registry_url": "http://registry"},
            {*OWNER, *LOGIN},
        ),
        ("gc", {"interval": "2m", "grace_period": "3h", "recover": "ab12cd34-1"}, OWNER),
    ],
)
def test_a_role_reads_every_variable_of_its_pod(monkeypatch, role, expected, without_a_flag):
    names = set_variables(monkeypatch, role, EVERYTHING)
    command = typer.main.get_command(app).commands[role]
    read = command.make_context(role, []).params
    expected |= {"storage": "s3://lake/demo", "trusted_cas": "/etc/lakestream/trusted-cas"}
    assert {name: str(read[name]) for name in expected} == expected
    unread = names - {parameter.envvar for parameter in command.params}
    assert unread == {f"LAKESTREAM_{name}" for name in without_a_flag}


@pytest.mark.parametrize(
    ("scheme", "region", "keys"),
    [
        ("s3", "eu-north-1", {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}),
        ("gs", None, {"GOOGLE_SKIP_SIGNATURE": "true"}),
        ("az", None, {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_ACCOUNT_KEY": "YQ=="}),
    ],
)
async def test_each_kind_of_store_is_called_at_its_endpoint(monkeypatch, scheme, region, keys):
    calls = []

    async def absent(request):
        calls.append((request.path, request.headers.get("Authorization", "")))
        return web.Response(status=404, text="<Error><Code>NoSuchKey</Code></Error>")

    async with RawTestServer(absent) as server:
        endpoint = f"http://127.0.0.1:{server.port}"
        store = {"url": f"{scheme}://lake/demo", "endpoint": endpoint, "region": region}
        set_variables(monkeypatch, "gc", STORES | {"objectStore": store})
        # A call to the provider's own address would end here too, and never leave the machine.
        for name, value in (keys | {"HTTPS_PROXY": endpoint, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(MissingObject):
            await open_object_store(store["url"]).get("cluster.json")
    ((path, signature),) = calls
    assert path == "/lake/demo/cluster.json"
    assert region is None or f"/{region}/s3/" in signature
