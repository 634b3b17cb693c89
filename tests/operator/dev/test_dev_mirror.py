"""`lakestream dev` runs a StreamMirror from its files, here with another `dev` as the source."""

import json
import urllib.request

import pytest

from tests.support import monitoring
from tests.support.manifests import as_yaml, cluster, mirror, secret, stream, user
from tests.support.orders import assert_replays, produce_orders
from tests.support.shell import Shell
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1200)

LOGIN = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "SCRAM-SHA-512",
    "sasl.username": "legacy",
    "sasl.password": "marker-right",
}


@pytest.mark.long
def test_dev_mirrors_and_promotes_as_its_files_are_edited(shell, tmp_path):
    source = Shell(tmp_path)
    access = [{"topic": "*", "operations": ["Read", "Write"]}]
    (tmp_path / "source.yaml").write_text(
        as_yaml(
            cluster(security={"authentication": "SCRAM-SHA-512"}),
            stream(partitions=2),
            user(username="legacy", access=access),
            secret("app-lakestream", password="marker-right"),
        )
    )

    def declare(password, **spec):
        sasl = {"mechanism": "SCRAM-SHA-512", "credentialsSecretRef": {"name": "login"}}
        (shell.folder / "mirror.yaml").write_text(
            as_yaml(
                mirror(source={"bootstrapServers": source.bootstrap, "sasl": sasl}, **spec),
                secret("login", username="legacy", password=password),
            )
        )

    def page():
        with urllib.request.urlopen(f"http://127.0.0.1:{shell.ports['metrics']}/metrics") as answer:
            return answer.read().decode()

    declare("marker-wrong")
    with source.dev("-f", "source.yaml"), shell.dev("-f", "mirror.yaml") as log:
        sent = produce_orders(source.bootstrap, 100, LOGIN)
        until(lambda: "StreamMirror data/old: the source's broker" in log())
        declare("marker-right", promote=["orders"])
        until(lambda: "StreamMirror data/old is ready" in log(), timeout=120)
        sent |= produce_orders(shell.bootstrap, 10, first=100)
        assert len(sent) == 110
        assert_replays(shell.bootstrap, sent)
        (topic,) = json.loads(shell.output("status", "-o", "json"))["mirrors"]["old"]["topics"]
        assert (topic["name"], topic["state"], topic["lag"]) == ("orders", "Promoted", 0)

        until(lambda: 'state="Promoted",topic="orders"} 1.0' in page())
        documented = {name: each.type for name, each in monitoring.documented("Mirror").items()}
        assert documented
        assert documented.items() <= monitoring.types_on(page()).items()
        assert "marker" not in log()
    assert not any(
        b"marker" in f.read_bytes() for f in shell.folder.glob(".lakestream/metadata.db*")
    )
