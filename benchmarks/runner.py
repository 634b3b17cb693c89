"""The benchmarks' command line: picks measures, repeats them and prints their figures.

A measure takes the servers and the options, and yields (figure, value) pairs.
"""

import argparse
import collections
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytest

# Without a program, the tests' helpers skip or fail as in pytest, and neither is an Exception.
_FAILURES = (Exception, pytest.skip.Exception, pytest.fail.Exception)


class Suite(NamedTuple):
    name: str
    measures: Sequence[Callable]
    on_request: Sequence[Callable] = ()
    add_options: Callable | None = None


def summary(samples):
    """The median, and the spread where there is one. Text is shown as it is."""
    if isinstance(samples[0], str):
        return "; ".join(dict.fromkeys(samples))
    low, median, high = min(samples), statistics.median(samples), max(samples)
    shown = [f"{v:,.0f}" if max(median, v) >= 100 else f"{v:.3g}" for v in (median, low, high)]
    return shown[0] if shown[1] == shown[2] else "{} ({} to {})".format(*shown)


def _named(suites, name):
    """The measures that a name on the command line stands for, by their full names."""
    found = {}
    for suite in suites:
        for measure in (*suite.measures, *suite.on_request):
            full = f"{suite.name}.{measure.__name__}"
            if name in (full, measure.__name__) or (
                name == suite.name and measure in suite.measures
            ):
                found[full] = measure
    return found


def _parser(suites, description):
    listed = "\n".join(
        f"  {suite.name}: "
        + ", ".join(
            [m.__name__ for m in suite.measures] + [f"[{m.__name__}]" for m in suite.on_request]
        )
        for suite in suites
    )
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"measures, of which those in brackets run only when named:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE")
    parser.add_argument("--tansu", metavar="BINARY")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of a load that is timed")
    parser.add_argument("--scale", type=float, default=1, help="of a load that is counted")
    for suite in suites:
        if suite.add_options:
            suite.add_options(parser)
    return parser


def _report(name, measure, servers, options):
    """Says whether every run succeeded. A run that fails adds no figure, and is the last."""
    samples, started, succeeded = collections.defaultdict(list), time.monotonic(), True
    try:
        for _ in range(options.runs):
            gc.collect()  # Ends the clients that earlier runs left, with their threads.
            for figure, value in list(measure(servers, options)):
                samples[figure].append(value)
    except _FAILURES:
        traceback.print_exc()
        succeeded = False
    for figure, values in samples.items():
        print(f"| {figure} | {summary(values)} |", flush=True)
    outcome = "took" if succeeded else "FAILED after"
    print(f"{name} {outcome} {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return succeeded


def run(suites, description, servers):
    """Goes on past a measure that fails, and exits with 1 at the end if any did."""
    parser, chosen = _parser(suites, description), {}
    options = parser.parse_intermixed_args()
    for name in options.measures or [suite.name for suite in suites]:
        chosen |= _named(suites, name) or parser.error(f"there is no measure {name}")
    with servers:
        failed = [name for name in chosen if not _report(name, chosen[name], servers, options)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
