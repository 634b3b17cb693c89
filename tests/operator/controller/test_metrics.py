import urllib.request

from tests.support import monitoring
from tests.support.kubernetes import OperatorProcess
from tests.support.manifests import cluster
from tests.support.waiting import eventually


async def test_the_operator_exports_what_the_manual_and_the_queries_name(idle_world):
    metrics = monitoring.documented("Operator")
    with OperatorProcess(idle_world.plane, idle_world.http_port) as operator:
        await idle_world.apply(cluster())

        def scrape():
            with urllib.request.urlopen(f"http://127.0.0.1:{operator.port}/metrics") as answer:
                page = answer.read().decode()
            names = {monitoring.family_of(each.name) for each in monitoring.samples_on(page)}
            assert names >= metrics.keys()
            assert monitoring.values_not_on(page, metrics) <= {"error"}  # takes a fault to appear
            return page

        page = await eventually(scrape)
    types = monitoring.types_on(page)
    assert {name: types[name] for name in types if name.startswith("lakestream_operator_")} == {
        name: metric.type for name, metric in metrics.items()
    }
    monitoring.promtool("check", "metrics", input=page)
