"""The architecture page maps the packages in the order that import-linter holds."""

import re
import tomllib

import pytest

from tests.support.manifests import ROOT

PAGE = (ROOT / "docs/internals/architecture.md").read_text()
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
    "contracts"
]


@pytest.mark.parametrize("part", ["Engine", "Operator"])
def test_the_map_lists_every_layer_from_the_lowest_up(part):
    table = PAGE.split(f"| {part} package |")[1].partition("\n\n")[0]
    [layers] = (
        contract["layers"] for contract in CONTRACTS if contract["name"] == f"{part} layers"
    )
    assert re.findall(r"^\| `(\w+)`", table, re.M) == " | ".join(layers).split(" | ")[::-1]
