import pytest

from lakestream.api import admin
from lakestream.api.catalog import Catalog, Draft
from lakestream.cli.failure import Failure
from lakestream.registry.settings import RegistrySettings
from lakestream.roles.settings import BrokerSettings
from lakestream_operator.dev.data_folder import DataFolder
from lakestream_operator.dev.file_watcher import FileWatcher
from lakestream_operator.dev.settings import DevSettings, Overrides
from lakestream_operator.plan.engine.planner import Planner
from tests.support.manifests import as_yaml, catalog, cluster, mirror, secret, stream, user
from tests.support.security import Authority

SECURE = cluster(security={"authentication": "SCRAM-SHA-512"})


def follow(folder, *bodies):
    (folder / "all.yaml").write_text(as_yaml(*bodies))
    return FileWatcher([folder], "default")


def save(files, path, text):
    path.write_text(text)
    assert [files.reload() for _ in range(3)] == [False, True, False]


def names(files):
    return sorted(resource.key.name for resource in files.members()[0])


def test_a_file_that_breaks_withdraws_nothing_and_delays_no_other(tmp_path, caplog):
    files = follow(tmp_path, SECURE, user(), secret("mine", password="x"))
    save(files, tmp_path / "all.yaml", "kind: [")
    save(files, tmp_path / "new.yaml", as_yaml(stream()))
    assert (names(files), list(files.manifests.secrets)) == (["app", "orders"], [("data", "mine")])
    assert "all.yaml:1: invalid YAML" in caplog.text
    save(files, tmp_path / "all.yaml", as_yaml(SECURE))
    assert names(files) == ["orders"]


def test_a_cluster_that_turns_invalid_stays_as_it_was(tmp_path, caplog):
    files = follow(tmp_path, SECURE)
    save(files, tmp_path / "all.yaml", as_yaml(cluster(securty={})))
    assert files.cluster.spec.security.authentication == "SCRAM-SHA-512"
    assert "did you mean security?" in caplog.text


def test_nothing_starts_on_manifests_that_kubectl_would_refuse(tmp_path, capsys):
    with pytest.raises(Failure, match="nothing was started"):
        follow(tmp_path, cluster(securty={}))
    assert "all.yaml:7: LakestreamCluster data/demo: spec.securty" in capsys.readouterr().err
    with pytest.raises(Failure, match="several: demo, other"):
        follow(tmp_path, cluster(), cluster("other"))


def test_cluster_refs_count_only_when_there_is_a_cluster(tmp_path):
    elsewhere = stream(clusterRef={"name": "other"})
    assert names(follow(tmp_path, elsewhere)) == ["orders"]
    assert names(follow(tmp_path, elsewhere, cluster())) == []


def test_tunables_and_secrets_come_from_the_files_and_flags_win(tmp_path):
    (issued := tmp_path / ".issued").mkdir()
    Authority(issued).issue_into(issued)
    pair = {name: (issued / name).read_text() for name in ("tls.crt", "tls.key")}
    declared = cluster(
        broker={"flushInterval": "50ms", "flushSize": "1Mi", "inlineRate": 0},
        compactor={"interval": "3s"},
        gc={"gracePeriod": "1m"},
        security={"tls": {"secretName": "tls"}},
        trustedCAs=[{"secretKeyRef": {"name": "tls", "key": "tls.crt"}}],
        schemaRegistry={"url": "http://127.0.0.1:1", "credentialsSecretRef": {"name": "login"}},
    )
    files = follow(
        tmp_path, declared, secret("tls", **pair), secret("login", username="u", password="p")
    )
    folder = DataFolder(tmp_path / ".data")
    dev = DevSettings(files, folder, Overrides(BrokerSettings()))
    options = dev.engine_options()
    assert (options.flush_interval, options.flush_size, options.inline_rate) == (0.05, 2**20, 0)
    assert (dev.compactor.interval, dev.gc.interval, dev.gc.grace_period) == (3, 60, 60)
    assert dev.broker.registry == RegistrySettings("http://127.0.0.1:1", "u", "p")
    assert (dev.broker.tls_dir / "tls.key").read_text() == pair["tls.key"]
    assert [file.read_text() for file in dev.trusted_cas().iterdir()] == [pair["tls.crt"]]
    dev = DevSettings(files, folder, Overrides(BrokerSettings(), interval=1, grace_period=0))
    assert (dev.compactor.interval, dev.gc.interval, dev.gc.grace_period) == (1, 1, 0)


def mirrors_after(files, draft):
    plan = Planner().plan(files.cluster, files.members()[0], None, admin.Report(draft))
    for change in plan.changes:
        admin.apply(draft, change)
    return list(draft.mirrors)


@pytest.mark.parametrize(
    "slip",
    [
        [cluster(), mirror(clusterRef={"name": "dmeo"})],
        [cluster(), mirror(clusterRef=None)],
        [cluster(), mirror(namespace="dtaa")],
        [cluster(), mirror("Old")],
        [cluster("renamed"), mirror()],
    ],
)
def test_a_slip_does_not_remove_a_mirror(tmp_path, slip):
    files, draft = follow(tmp_path, cluster(), mirror()), Draft(Catalog())
    assert mirrors_after(files, draft) == ["old"]
    save(files, tmp_path / "all.yaml", as_yaml(*slip))
    assert mirrors_after(files, draft) == ["old"]
    save(files, tmp_path / "all.yaml", as_yaml(cluster()))
    assert mirrors_after(files, draft) == []


def test_a_mirror_stays_when_a_catalog_moves_the_undeclared_cluster(tmp_path):
    files, draft = follow(tmp_path, mirror()), Draft(Catalog())
    assert mirrors_after(files, draft) == ["old"]
    elsewhere = catalog(namespace="lake", clusterRef={"name": "demo"})
    assert mirrors_after(follow(tmp_path, elsewhere, mirror()), draft) == ["old"]
