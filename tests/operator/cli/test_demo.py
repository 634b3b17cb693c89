"""`lakestream demo` as a process, the way the README runs it."""

import re
from importlib import resources

import pytest

from lakestream_operator.manifests.load import read_manifests
from tests.support.manifests import ROOT
from tests.support.manual import README, blocks

pytestmark = pytest.mark.timeout(1200)

QUICKSTART = ROOT / "examples/quickstart"


def test_the_demo_goes_from_manifests_to_a_table_and_leaves_nothing_behind(shell):
    printed = shell.output("demo")
    assert "lake.lakestream.orders, exactly once" in printed
    assert ["1000", "anchor", "1"] in [line.split()[:3] for line in printed.splitlines()]
    assert list(shell.folder.iterdir()) == []

    def form(text):
        return re.sub(r"\d{4}-[\d:.T-]+Z|─+", "", text).split()

    (sample,) = blocks(README, "text")
    assert form(sample) == form(printed.partition("\nNext,")[0])


def test_the_demos_copy_of_the_quickstart_is_current():
    packaged = resources.files("lakestream_operator.cli") / "quickstart.yaml"
    assert read_manifests([packaged]).resources == read_manifests([QUICKSTART]).resources
