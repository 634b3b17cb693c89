"""Runs the benchmarks, untuned clients first, and prints a table row for each figure.

python -m benchmarks [--runs 3] [--tansu BINARY] [MODULE | MEASURE | MODULE.MEASURE ...]

A module lists its measures in MEASURES. It may also have ON_REQUEST, the measures that run only
when they are named, and `add_options(parser)`.
"""

import importlib

from benchmarks import rig, runner

MODULES = [
    "clients",
    "beside_kafka",
    "transactions",
    "mirror",
    "wide_tables",
    "compaction",
    "compacted",
    "lagging",
    "tail",
    "commits",
    "journal",
    "engine",
    "materialization",
    "zero_copy",
    "transforms",
]


def _suite(name):
    module = vars(importlib.import_module(f"benchmarks.{name}"))
    return runner.Suite(
        name, module["MEASURES"], module.get("ON_REQUEST", ()), module.get("add_options")
    )


if __name__ == "__main__":
    runner.run([_suite(name) for name in MODULES], __doc__, rig.Rig())
