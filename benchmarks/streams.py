"""Measures how the operator scales with Streams, beside a plain `kubectl create` of the same.

    python -m benchmarks.streams [--streams 1000 10000]

A real API server and etcd, the operator with the chart's RBAC, and one broker on PostgreSQL and
MinIO, all on loopback. Nothing runs pods, so this script reports the workloads as rolled out.
"""

import argparse
import asyncio
import time

from benchmarks.rig import Rig, cpu_seconds, peak_mib, summary
from tests.support import manifests
from tests.support.bodies import STORES, ready_condition, store_secrets
from tests.support.brokers import BrokerProcess
from tests.support.kubernetes import (
    ControlPlane,
    OperatorProcess,
    as_list,
    collection_path,
    namespace,
)
from tests.support.manifests import HOME
from tests.support.waiting import eventually

EDITS = 10


async def until_ready(api, names, since):
    """Follows one watch, which costs the API server far less than polling."""
    waiting = set(names)
    while waiting:
        async for body in api.watch(collection_path("Stream", HOME), since):
            since = body["metadata"]["resourceVersion"]
            if ready_condition(body).get("status") == "True":
                waiting.discard(body["metadata"]["name"])
            if not waiting:
                break
    return time.perf_counter()


async def measure(plane, stores, count):
    names = [f"stream-{number}" for number in range(count)]
    create = ("create", "-f", "-")
    everything = as_list(*(manifests.stream(name) for name in names))

    async with plane.api() as api:
        plane.kubectl(*create, input=as_list(namespace(HOME), namespace("alone")))
        await api.apply(*store_secrets(), manifests.cluster(**STORES))
        started = time.perf_counter()
        plane.kubectl(*create, input=everything.replace(f'"{HOME}"', '"alone"'))
        alone = time.perf_counter() - started
        plane.kubectl("delete", "--raw", collection_path("Stream", "alone"))

        broker = BrokerProcess(stores)
        with OperatorProcess(plane, broker.http_port) as operator:
            await eventually(lambda: api.get("Deployment", "demo-gc"))
            token = (await api.values("demo-admin"))["token"].decode()
            broker.variables["LAKESTREAM_ADMIN_TOKEN"] = token
            with broker:
                for workload in await api.all("StatefulSet") + await api.all("Deployment"):
                    await api.roll_out(workload)
                ready = await api.condition("LakestreamCluster", "demo")

                started = time.perf_counter()
                finished, _ = await asyncio.gather(
                    until_ready(api, names, ready["metadata"]["resourceVersion"]),
                    asyncio.to_thread(plane.kubectl, *create, input=everything),
                )
                converged = finished - started

                edits = []
                for name in names[:: max(1, count // EDITS)]:
                    started = time.perf_counter()
                    edited = await api.edit("Stream", name, {"spec": {"partitions": 2}})
                    since = edited["metadata"]["resourceVersion"]
                    edits.append(await until_ready(api, [name], since) - started)
                    assert (await api.get("Stream", name))["status"]["partitions"] == 2

                before = cpu_seconds(operator)
                await asyncio.sleep(idle := min(30, count / 100))
                share = (cpu_seconds(operator) - before) / idle
                peak = peak_mib(operator)
    return (
        f"| {count:,} | {alone:.1f} | {converged:.1f} | {converged / alone:.1f} "
        f"| {summary(edits)} | {peak} | {share:.1%} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, nargs="+", default=[1000, 10_000])
    counts = parser.parse_args().streams
    print(
        "| Streams | kubectl create, s | All Ready, s | Ratio | One edit, s | Peak MiB | Idle CPU |"
    )
    print("|---" * 7 + "|")
    with Rig() as rig:
        for count in counts:
            with ControlPlane.started() as plane, rig.stores() as stores:
                print(asyncio.run(measure(plane, stores, count)), flush=True)


if __name__ == "__main__":
    main()
