"""`lakestream dead-letters` beside `lakestream dev`, as the manual runs it."""

import json
import re

import pytest
from typer.testing import CliRunner

from lakestream.api.errors import InvalidArgument
from lakestream.cli.failure import Failure
from lakestream_operator.cli import dead_letters
from lakestream_operator.cli.main import app
from tests.support.clients import produce
from tests.support.manifests import HOME, as_yaml, baseline, catalog, policy, stream
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1200)
COPY = {"namespace": HOME, "name": "copy"}


def test_letters_are_listed_mended_by_a_hint_and_redriven(shell, monkeypatch):
    def run(*arguments):
        folder = f"--data-dir={shell.folder / '.lakestream'}"
        return CliRunner().invoke(app, [*arguments, folder], catch_exceptions=False).stdout

    def declare(type_):
        tables = baseline(evolution={"rescue": False}, columns=[{"name": "total", "type": type_}])
        more = policy("more", of="orders", additional=True, tableIdentifier=COPY)
        manifest.write_text(as_yaml(catalog(), tables, more, stream(schema={"type": "JSON"})))

    manifest = shell.folder / "all.yaml"
    declare("long")
    with shell.dev("-f", manifest, "--interval=1s"):
        values = [b'{"total": 1}', b'{"total": "n/a"}', b'{"total": "none"}', b"{"]
        produce(shell.bootstrap, "orders", values)
        until(lambda: run("status").count("dead letters: 3") == 2)
        assert re.search(r"\+ more +4 +0s +RUNNING +lake.data.copy", run("status"))
        assert "add {name: total, type: string} to the policy's columns" in run("status")
        listed = json.loads(run("dead-letters", "list", "orders", "-o", "json"))
        assert (listed["table"], listed["records"]) == ("lake.data.orders_dlt", 3)
        assert [(r["records"], r["offset"]) for r in listed["reasons"]] == [(2, 1), (1, 3)]
        with pytest.raises(Failure, match="give --yes"):
            run("dead-letters", "redrive", "orders")

        declare("string")
        until(lambda: "are bad records" not in run("status"))
        printed = run("dead-letters", "redrive", "orders", "--yes")
        assert printed == "redrive done: 2 passed, 0 superseded by later records, 1 stayed\n"
        assert "copy_dlt, dead letters: 3" in run("dead-letters", "list", "orders", "--table=copy")
        assert run("dead-letters", "redrive", "orders", "--table=more", "--yes") == printed
    assert (
        json.loads(run("show", "orders", "--table=more", "-o", "json"))["table"] == "lake.data.copy"
    )
    with pytest.raises(InvalidArgument, match=r"no table cpy; .* lake.data.orders, lake.data.copy"):
        run("show", "orders", "--table=cpy")
    rows = json.loads(run("show", "orders", "-o", "json"))["rows"]
    assert sorted(row["total"] for row in rows) == ["1", "n/a", "none"]
    assert "not JSON" in run("dead-letters", "list", "orders")
    monkeypatch.setattr(dead_letters, "_POLL_SECONDS", 0)
    with pytest.raises(Failure, match="no compactor is running"):
        run("dead-letters", "redrive", "orders", "--yes")
