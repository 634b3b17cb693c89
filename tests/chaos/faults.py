"""The faults. Each is a context manager: entering causes it, and leaving heals it."""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.support.proxy import Mode


class Fault(NamedTuple):
    name: str
    target: object  # Two faults never share a target at one time.
    seconds: float
    cause: Callable[[], contextlib.AbstractContextManager]


@contextlib.contextmanager
def _away(node, number, skew=None):
    node.wanted = False
    node.signal(number)
    if skew is not None:
        node.variables["CLOCK_SKEW"] = str(skew)
    yield
    node.wanted = True


@contextlib.contextmanager
def _frozen(node):
    node.signal(signal.SIGSTOP)
    yield
    node.signal(signal.SIGCONT)


@contextlib.contextmanager
def _network(proxies, mode):
    for proxy in proxies:
        proxy.set(mode)
    yield
    for proxy in proxies:
        proxy.set(Mode.HEALTHY)


def deck(cluster, workload, random):
    """One fault of each kind, shuffled."""

    def on(nodes, name, seconds, cause, *arguments):
        node = random.choice(nodes)
        return Fault(f"{name} {node.name}", node, seconds, lambda: cause(node, *arguments))

    def network(store, mode, seconds):
        nodes = random.choice([cluster.nodes, *([node] for node in cluster.nodes)])
        proxies = [getattr(node, store) for node in nodes]
        whom = nodes[0].name if len(nodes) == 1 else "all"
        return Fault(
            f"{store} {mode.value} for {whom}", store, seconds, lambda: _network(proxies, mode)
        )

    brief, past_a_lease = random.uniform(1, 4), random.uniform(7, 12)
    outage = random.choice([Mode.CUT, Mode.BLACK_HOLE])
    faults = [
        on(cluster.brokers, "SIGKILL", brief, _away, signal.SIGKILL),
        on(cluster.workers, "SIGKILL", brief, _away, signal.SIGKILL),
        on(cluster.brokers, "SIGSTOP", past_a_lease, _frozen),
        on(cluster.workers, "SIGSTOP", past_a_lease, _frozen),
        on(cluster.brokers, "scale away", past_a_lease, _away, signal.SIGTERM),
        on(
            cluster.nodes, "skew the clock of", 0, _away, signal.SIGKILL, random.choice([-780, 780])
        ),
        Fault("restart PostgreSQL", cluster.postgres, brief, cluster.postgres.down),
        network("database", Mode.CUT, brief),
        network("database", Mode.BLACK_HOLE, past_a_lease),
        network("bucket", Mode.CUT, brief),
        network("bucket", Mode.BLACK_HOLE, past_a_lease),
        network("bucket", Mode.SLOW, brief),
        network("bucket", Mode.UNAVAILABLE, brief),
        network("bucket", Mode.TRUNCATED, brief),
        Fault(
            "catalog outage", "catalog", past_a_lease, lambda: _network([cluster.catalog], outage)
        ),
        Fault("delete a topic", "topic", 0, workload.topic_deleted),
    ]
    random.shuffle(faults)
    return faults


def inflict(cluster, workload, random, count, seconds_between):
    """Faults overlap. All are healed when this returns their names."""
    active, names, faults = [], [], []

    def heal(until):
        while True:
            for entry in [entry for entry in active if entry[0] <= time.monotonic()]:
                active.remove(entry)
                entry[2].close()
            if until():
                return
            time.sleep(0.05)

    try:
        for _ in range(count):
            faults = faults or deck(cluster, workload, random)
            fault, start = faults.pop(), time.monotonic() + random.uniform(0, 2 * seconds_between)
            heal(
                lambda target=fault.target, start=start: (
                    time.monotonic() >= start and all(other != target for _, other, _ in active)
                )
            )
            stack = contextlib.ExitStack()
            stack.enter_context(fault.cause())
            active.append((time.monotonic() + fault.seconds, fault.target, stack))
            names.append(fault.name)
            print(time.strftime("%X"), fault.name, f"for {fault.seconds:.0f} s", flush=True)
    finally:
        heal(lambda: not active)
    return names
