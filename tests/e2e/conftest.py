"""These tests change and delete things, so they run only on the context that is named for them.

They need the image `lakestream:dev` in the cluster, no earlier installation, and a route to pods
and Service names. kubectl, helm and kcat come from the PATH.
"""

import os

import pytest

from tests.support.kubernetes import SYSTEM
from tests.support.live import QUICKSTART, Namespace, Quickstart
from tests.support.reader import Reader, steps

CONTEXT = os.environ.get("E2E_KUBE_CONTEXT")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.timeout(1500))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and CONTEXT:
        for name in (SYSTEM, QUICKSTART, *(each.name for each in getattr(item, "spaces", ()))):
            report.sections.append((f"namespace {name}", Namespace(CONTEXT, name).describe()))
    return report


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    if not CONTEXT:
        pytest.fail("set E2E_KUBE_CONTEXT to the context of a cluster to spare", pytrace=False)
    return Reader(CONTEXT, tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="session")
def quickstart(reader):
    _with_kind, _with_docker, deploy, _forward, _look = steps("Install")
    assert "Lakestream is ready" in reader.type(deploy.replace("REGISTRY/", ""))
    installed = Quickstart(CONTEXT)
    installed.admit_tests()
    return installed


@pytest.fixture
def system(quickstart):
    return Namespace(CONTEXT, SYSTEM)


@pytest.fixture
def new_namespace(quickstart, request):
    request.node.spaces = made = []

    def create(name):
        made.append(Namespace(CONTEXT, name).create())
        return made[-1]

    yield create
    for space in made:
        space.kubectl("delete", "namespace", space.name, "--ignore-not-found", "--wait=false")
