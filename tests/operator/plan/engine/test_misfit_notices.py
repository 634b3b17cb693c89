"""How rescued values, dead letters and a redrive reach the resources and the admin API."""

import aiohttp

from tests.support.admin import TOKEN, serving
from tests.support.manifests import baseline, stream


async def test_a_stream_counts_and_warns_and_a_topic_without_one_warns_on_its_baseline(
    operator, lake
):
    orders, tables = stream(schema={"type": "JSON"}), baseline(defaultSchemaType="JSON")
    await operator.apply(tables, orders)
    await lake.engine.catalog.edit(lambda draft: draft.create_topic(lake.namespace, "clicks"))
    await lake.deliver({"total": 1})
    await lake.deliver({"total": "n/a"})
    await lake.deliver({"page": 1}, b"{", topic="clicks")
    await operator.apply()
    condition = operator.condition(orders)
    assert (condition.reason, condition.health.value, condition.warns) == (
        "ValuesRescued",
        "Ready",
        True,
    )
    assert "add {name: total, type: string} to the policy's columns" in condition.message
    shown = condition.details["materialization"]
    assert (shown["rescued"], shown["deadLetters"]) == (1, 0)
    condition = operator.condition(tables)
    assert (condition.reason, condition.warns) == ("BadRecords", True)
    assert "topic clicks" in condition.message


async def test_only_the_admin_asks_for_a_redrive_and_the_operator_leaves_it(operator, lake):
    await operator.apply(baseline(), stream(schema={"type": "JSON"}))
    await lake.deliver(b"{")
    async with serving(lake.engine) as url, aiohttp.ClientSession() as http:

        async def post(token, **body):
            headers = {"Authorization": f"Bearer {token}"}
            answer = await http.post(f"{url}/v1/redrive", json=body, headers=headers)
            return answer.status, await answer.text()

        assert (await post(TOKEN, stream="absent"))[0] == 400
        assert (await post(TOKEN, topic="orders"))[0] == 400
        asked = await post(TOKEN, stream="data/orders")
        assert asked == (200, '{"namespace":"data","name":"orders","request":1}')
        assert (await post("wrong", stream="orders"))[0] == 401
    await operator.apply(stream(schema={"type": "JSON"}, partitions=2))
    await lake.deliver()
    redrive = (await lake.status()).redrive
    assert (redrive.request, redrive.done, redrive.stayed) == (1, True, 1)
