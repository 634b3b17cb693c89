"""Finding a cluster through a real API server, as `status` and `show` do."""

import pytest

from lakestream.cli.failure import Failure
from lakestream_operator.cli.remote import RemoteCluster
from lakestream_operator.kube.client import KubeError
from tests.support.kubernetes import ControlPlane, as_list, namespace
from tests.support.manifests import cluster
from tests.support.waiting import free_port


@pytest.fixture
def plane():
    with ControlPlane.started() as started:
        yield started


def test_status_finds_its_cluster_from_the_kubeconfig_or_says_why_not(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.server.kubeconfig))
    clusters = [
        cluster(n) | {"metadata": {"name": n, "namespace": "finance"}} for n in ("one", "two")
    ]
    plane.kubectl("create", "-f", "-", input=as_list(namespace("finance"), *clusters))
    with pytest.raises(Failure, match="choose one of finance/one, finance/two with"):
        RemoteCluster(None, "finance", None)
    with pytest.raises(Failure, match="no LakestreamCluster three in any namespace"):
        RemoteCluster(None, None, "three")
    with pytest.raises(Failure, match="finance/two has no ready broker pod"):
        RemoteCluster("test", None, "two").overview()
    with pytest.raises(Failure, match="cannot use the kubeconfig"):
        RemoteCluster("absent", None, None)
    monkeypatch.setenv("KUBECONFIG", str(plane.server.write_kubeconfig("wrong")))
    with pytest.raises(KubeError, match="cannot list lakestreamclusters: Unauthorized"):
        RemoteCluster(None, None, None)
    nobody = f"https://127.0.0.1:{free_port()}"
    monkeypatch.setenv("KUBECONFIG", str(plane.server.write_kubeconfig("any", url=nobody)))
    with pytest.raises(KubeError, match="cannot reach the Kubernetes API server"):
        RemoteCluster(None, None, None)
