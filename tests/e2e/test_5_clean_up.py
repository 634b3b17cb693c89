"""The end of docs/start/quickstart.md. It runs last, since it removes the installation."""

from tests.support.reader import steps


def test_the_page_adds_a_stream_and_brokers_and_then_removes_everything(quickstart, reader, system):
    (grow,), (clean_up,) = steps("Add a stream, add brokers"), steps("Clean up")
    reader.type(grow)
    assert quickstart.get("stream/clicks")["status"]["partitions"] == 12
    assert quickstart.get("lsc/demo")["spec"]["broker"]["replicas"] == 4

    reader.type(clean_up)
    assert quickstart.kubectl("get", "namespace", quickstart.name, "--ignore-not-found") == ""
    assert system.get("deployments")["items"] == []
