import pytest

from tests.support.kubernetes import ControlPlane, as_list, namespace
from tests.support.world import NAMESPACES, World


@pytest.fixture(scope="session")
def plane():
    with ControlPlane.started() as started:
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        spaces = (namespace(name, **restricted) for name in NAMESPACES)
        started.kubectl("create", "-f", "-", input=as_list(*spaces))
        yield started


@pytest.fixture(scope="session")
def operator_kubeconfig(plane):
    """Has exactly the rights that the chart grants."""
    return plane.server.write_kubeconfig(plane.token())


@pytest.fixture
async def idle_world(plane, operator_kubeconfig, embedded_engine, tmp_path):
    """With no operator yet."""
    async with World.opened(plane, operator_kubeconfig, embedded_engine, tmp_path) as world:
        yield world


@pytest.fixture
async def world(idle_world):
    idle_world.start_operator()
    return idle_world
