import pytest

from lakestream_operator.plan.conditions import Health
from lakestream_operator.plan.workloads.health import pods_condition, unready_containers
from lakestream_operator.resources import Key, parse
from tests.support import manifests

CLUSTER = parse(manifests.cluster())
UP = {"observedGeneration": 2, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}


def observed(**status):
    metadata = {"name": "demo-broker", "generation": 2}
    body = {"kind": "StatefulSet", "metadata": metadata, "status": UP | status}
    body["spec"] = {"replicas": 1}
    return {Key("StatefulSet", "data", "demo-broker"): body}


def pod(status=None, **container):
    container = {"name": "broker", "image": "typo:1", "ready": False, **container}
    return {
        "metadata": {"name": "demo-broker-0"},
        "spec": {
            "containers": [{"name": "broker", "ports": [{"name": "metrics", "containerPort": 1}]}]
        },
        "status": {"podIP": "127.0.0.1", "containerStatuses": [container], **(status or {})},
    }


def crashed(**terminated):
    return pod(
        state={"waiting": {"reason": "CrashLoopBackOff"}},
        lastState={"terminated": {"exitCode": 1, **terminated}},
    )


@pytest.mark.parametrize(
    ("failing", "reason", "words"),
    [
        (
            pod(state={"waiting": {"reason": "ImagePullBackOff"}}),
            "ImageUnavailable",
            "cannot get image typo:1",
        ),
        (crashed(message="starting\nNoSuchBucket: lake\n"), "PodNotReady", "stopped: NoSuchBucket"),
        (crashed(reason="OOMKilled"), "PodNotReady", "ran out of memory"),
        (crashed(), "PodNotReady", "exit code 1"),
        (
            pod(state={"waiting": {"reason": "CreateContainerConfigError", "message": "no key"}}),
            "PodNotReady",
            "cannot start: no key",
        ),
        (
            pod({"conditions": [{"reason": "Unschedulable", "message": "Insufficient cpu"}]}),
            "Unschedulable",
            "Insufficient cpu",
        ),
    ],
)
def test_a_failing_pod_is_explained(failing, reason, words):
    condition = pods_condition(CLUSTER, observed(readyReplicas=0), [failing], {})
    assert (condition.health, condition.reason) == (Health.RECONCILING, reason)
    assert words in condition.message


def test_a_running_pod_that_is_not_ready_gives_its_own_cause():
    pods = [pod(state={"running": {}})]
    assert list(unready_containers(pods)) == [("demo-broker-0", "broker", "127.0.0.1", 1)]
    complaints = {("demo-broker-0", "broker"): "the database is down"}
    condition = pods_condition(CLUSTER, observed(readyReplicas=0), pods, complaints)
    assert condition.message == "broker in pod demo-broker-0 is not ready: the database is down"


def test_an_old_crash_or_an_evicted_pod_does_not_count():
    recovered = pod(ready=True, state={"running": {}}, lastState={"terminated": {"exitCode": 1}})
    evicted = pod({"phase": "Failed"}, state={"terminated": {"exitCode": 137}})
    assert pods_condition(CLUSTER, observed(), [recovered, evicted], {}) is None


@pytest.mark.parametrize(
    "status",
    [{"observedGeneration": 1}, {"updatedReplicas": 0}, {"readyReplicas": 0}, {"replicas": 2}],
)
def test_a_rollout_is_not_ready_until_it_is_over(status):
    assert pods_condition(CLUSTER, observed(**status), [], {}).reason == "RollingOut"


def test_a_cluster_without_brokers_is_not_usable():
    stopped = parse(manifests.cluster(broker={"replicas": 0}))
    assert pods_condition(stopped, observed(), [], {}).reason == "ScaledToZero"
