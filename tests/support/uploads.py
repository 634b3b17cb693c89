"""Lets a test decide when each upload ends."""

import asyncio

from tests.support.waiting import eventually


class HeldUploads:
    """Each WAL object waits until the test lets it go, or makes it fail."""

    def __init__(self, engine):
        self._gates, put = {}, engine.objects.put

        async def held(key, data):
            if key.startswith("wal/"):
                gate = self._gates.setdefault(key, asyncio.get_running_loop().create_future())
                await asyncio.shield(gate)
            await put(key, data)

        engine.objects.put = held

    @property
    def gates(self):
        return list(self._gates.values())

    async def gate(self, number):
        await eventually(lambda: len(self._gates) > number)
        return self.gates[number]
