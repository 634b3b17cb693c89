import io

from rich.console import Console

from lakestream.api.overview import JournalStatus, Overview, StreamSummary
from lakestream.api.status import MaterializationState, MaterializationStatus
from lakestream.cli import display

STATUS = MaterializationStatus(
    MaterializationState.RUNNING, "lake.lakestream.orders", lag_seconds=7, dead_letters=2, skipped=3
)
ORDERS = StreamSummary("lakestream", "orders", 6, 3_000_000, 2_000_000, 1_000_000, STATUS)


def lines(view, width):
    Console(file=(screen := io.StringIO()), width=width).print(view)
    return [" ".join(line.split()) for line in screen.getvalue().splitlines()]


def test_a_narrow_terminal_loses_whole_columns_and_keeps_the_frontiers():
    view = display.overview_view(Overview("id", "1", [], [ORDERS], []))
    frontiers = "lakestream/orders 3,000,000 2,000,000 1,000,000 7s RUNNING"
    assert f"{frontiers} 6 lake.lakestream.orders" in lines(view, 120)
    assert frontiers in lines(view, 72)
    assert "lakestream/orders: dead letters: 2; skipped: 3" in lines(view, 72)


def test_rows_too_wide_for_the_terminal_get_a_line_for_each_value():
    view = display.rows_view(["a", "b"], [{"a": "x" * 30, "b": "y" * 30}])
    assert f"{'x' * 30} {'y' * 30}" in lines(view, 80)
    assert lines(view, 40)[2:] == [f"a {'x' * 30}", f"b {'y' * 30}"]


def test_the_journal_has_a_line_of_its_own():
    def said(*journal):
        return lines(display.overview_view(Overview("id", "1", [], [], [], *journal)), 200)[1]

    times = "last cut 1970-01-01 00:01:01Z, checkpoint 1970-01-01 00:00:01Z"
    assert said(JournalStatus(61_000, 1000)) == f"Journal: {times}, lag 0s"
    assert said(JournalStatus(61_000, 1000, 12, "behind")) == f"Journal: {times}, lag 12s; behind"
    assert said() == "Journal: not begun: the brokers' release has none"
