"""What examples/production promises of its database."""

from datetime import UTC, datetime

import pytest
import yaml

from lakestream_operator.plan.workloads.naming import Installation, key_of
from lakestream_operator.plan.workloads.planner import plan_workloads
from lakestream_operator.resources import parse
from tests.support.bodies import stored_secret
from tests.support.manifests import ROOT
from tests.support.roles import RoleProcess
from tests.support.security import Authority
from tests.support.servers import Postgres
from tests.support.stores import Stores

PLATFORM = {
    body["kind"]: body
    for file in (ROOT / "examples/production/platform").glob("*.yaml")
    for body in yaml.safe_load_all(file.read_text())
}


def test_the_database_archives_its_wal_to_a_store_that_a_schedule_also_backs_up_to():
    database, schedule = PLATFORM["Cluster"], PLATFORM["ScheduledBackup"]["spec"]
    (plugin,) = database["spec"]["plugins"]
    assert plugin["isWALArchiver"]
    assert plugin["parameters"]["barmanObjectName"] == PLATFORM["ObjectStore"]["metadata"]["name"]
    assert schedule["cluster"]["name"] == database["metadata"]["name"]
    assert schedule["pluginConfiguration"]["name"] == plugin["name"]


def test_every_role_refuses_a_database_that_the_trusted_ca_did_not_certify(authority, tmp_path):
    (trusted := tmp_path / "trusted").mkdir()
    (trusted / "0.pem").write_bytes(Authority(tmp_path, "another").file.read_bytes())
    secrets = [
        stored_secret("main-db-app", "streaming", uri="postgresql://main-db-rw.streaming/app"),
        stored_secret("main-db-ca", "streaming", **{"ca.crt": authority.file.read_bytes()}),
    ]
    observed = {key_of(s): s | {"metadata": s["metadata"] | {"uid": "u"}} for s in secrets}
    cluster = parse(PLATFORM["LakestreamCluster"])
    plan = plan_workloads(cluster, observed, Installation("image", "system"), datetime.now(UTC))
    pods = [body["spec"]["template"] for body in plan.objects if "template" in body.get("spec", {})]
    libpq, *others = (
        {v["name"]: v["value"] for v in pod["spec"]["containers"][0]["env"] if "PG" in v["name"]}
        for pod in pods
    )
    assert others == [libpq, libpq]

    with Postgres(tls=authority.issue()) as server:
        stores = Stores(server.new_database(), f"file://{tmp_path}/objects", libpq)
        gc = RoleProcess("gc", stores, TRUSTED_CAS=trusted)
        with pytest.raises(RuntimeError, match="certificate verify failed"), gc:
            pass
        (trusted / "0.pem").write_bytes(authority.file.read_bytes())
        with RoleProcess("gc", stores, TRUSTED_CAS=trusted) as gc:
            assert gc.answers()
