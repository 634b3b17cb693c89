import asyncio

from lakestream_operator.controller import status_writer
from lakestream_operator.controller.cache import ResourceCache
from lakestream_operator.plan import conditions
from lakestream_operator.plan.conditions import Condition, Reason
from tests.support import manifests
from tests.support.waiting import eventually


class Recorder:
    """Answers status writes as the API server would."""

    def __init__(self):
        self.written = []

    async def patch_status(self, key, steps):
        self.written.append((key.name, steps[-1]["value"]["records"]))
        return stored(key.name, len(self.written) + 1) | {"status": steps[-1]["value"]}

    async def create(self, event):
        pass


def stored(name, version=1):
    metadata = {"uid": name, "generation": 1, "resourceVersion": str(version)}
    return manifests.stream(name, metadata=metadata)


async def test_counters_wait_their_turn_and_news_overtakes_them(monkeypatch):
    kube, resources = Recorder(), ResourceCache(lambda key: None)
    writer = status_writer.StatusWriter(kube, resources, lambda key: None)
    resources.listed("Stream", None, [stored("a"), stored("b")], "1")
    a, b = resources

    def conclude(entry, records, reason=Reason.APPLIED):
        condition = Condition(reason, details={"records": records})
        writer.submit(entry, entry.resource, condition)

    running = asyncio.create_task(writer.run())
    monkeypatch.setattr(conditions, "COUNTER_SECONDS", 3600)
    conclude(a, 1)
    await eventually(lambda: kube.written)
    conclude(a, 2)
    conclude(b, 1)
    await eventually(lambda: len(kube.written) > 1)
    assert kube.written == [("a", 1), ("b", 1)]

    monkeypatch.setattr(conditions, "COUNTER_SECONDS", 0)
    conclude(a, 2)
    conclude(b, 2, reason=Reason.APPLYING)
    await eventually(lambda: len(kube.written) > 3)
    assert kube.written[2:] == [("b", 2), ("a", 2)]
    running.cancel()
