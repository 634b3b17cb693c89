"""The Iceberg and Delta sinks alone, on SQLite and a folder, with ten-field rows.

python -m benchmarks.tables upsert [--rows 1000000] [--keys 100000]
python -m benchmarks.tables commits [--commits 1000]
python -m benchmarks.tables append [--rows 1000000]
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.tables.sink import Change, Layout
from lakestream.tables.sinks.pool import sink_class
from tests.support import duck
from tests.support.commits import NAME, SOURCE, Background
from tests.support.stores import Stores

SINKS = ("ICEBERG", "DELTA")
KEYED = Layout(key=("id",))
LOAD_ROWS = 250_000


def orders(ids, rng, offset):
    def text(prefix, distinct):
        numbers = pa.array(rng.integers(distinct, size=len(ids))).cast(pa.string())
        return pc.binary_join_element_wise(prefix, numbers, "-")

    offsets = np.arange(offset, offset + len(ids))
    rows = pa.table(
        {
            "id": ids,
            "customer": rng.integers(10**6, size=len(ids)),
            "sku": text("sku", 10**5),
            "quantity": rng.integers(1, 9, len(ids)),
            "price": rng.uniform(1, 500, len(ids)).round(2),
            "currency": text("currency", 3),
            "status": text("status", 3),
            "city": text("city", 500),
            "gift": rng.random(len(ids)) < 0.1,
            "placed": offsets + 1_767_225_600_000,
            "__partition": np.zeros(len(ids), np.int32),
            "__offset": offsets,
            "__timestamp": pa.array(offsets, pa.timestamp("us", "UTC")),
        }
    )
    return rows.cast(rows.schema.set(0, rows.schema.field(0).with_nullable(False)))


@contextlib.contextmanager
def opened(kind, folder):
    with Background() as background:
        engine = background.enter(Stores.embedded(Path(folder)).open())
        with contextlib.closing(sink_class(kind)(background.connection(engine))) as sink:
            yield sink


def visit(sink, layout, rows):
    """What the compactor does with a table each time: the seconds until the commit, and in all."""
    started = time.perf_counter()
    table = sink.load(NAME, layout) or sink.create(NAME, rows.schema, layout, "benchmark")
    table.arrange()
    start = table.offsets(SOURCE, 1)
    table.commit(Change(SOURCE, start, {0: start.get(0, 0) + len(rows)}, rows))
    committed = time.perf_counter()
    table.upkeep()
    return committed - started, time.perf_counter() - started


def count(kind, folder):
    """Rows and distinct ids, by DuckDB."""
    root = Path(folder, "objects/tables")
    if kind == "DELTA":
        scan = duck.delta_scan(root / "delta/shop/orders")
    else:
        scan = duck.iceberg_scan(max(root.rglob("*.metadata.json")))
    db = duck.connect(kind.lower())
    return db.execute(f"SELECT count(*), count(DISTINCT id) FROM {scan}").fetchone()


def merge(kind, folder, options):
    """In a process of its own, so that its peak memory is the merge's."""
    rng, process, peak, done = np.random.default_rng(2), psutil.Process(), [0], threading.Event()
    keys = [rng.choice(options.rows, options.keys, replace=False) for _ in range(3)]
    changes = [orders(ids, rng, options.rows) for ids in keys]

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], process.memory_info().rss)

    with opened(kind, folder) as sink:
        threading.Thread(target=watch, daemon=True).start()
        seconds = [visit(sink, KEYED, rows)[0] for rows in changes]
        done.set()
    return {"seconds": round(statistics.median(seconds), 3), "peak_mib": peak[0] >> 20}


def upsert(options):
    """The median of three merges of random keys into a table in random order."""
    results = {}
    for kind in options.sinks:
        with tempfile.TemporaryDirectory() as folder:
            rng = np.random.default_rng(1)
            ids = rng.permutation(options.rows)
            with opened(kind, folder) as sink:
                for at in range(0, options.rows, LOAD_ROWS):
                    visit(sink, Layout(), orders(ids[at : at + LOAD_ROWS], rng, at))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[kind] = pool.apply(merge, (kind, folder, options))
            assert count(kind, folder) == (options.rows, options.rows)
    if len(results) == len(SINKS):
        ratio = results["ICEBERG"]["seconds"] / results["DELTA"]["seconds"]
        results["iceberg_over_delta"] = round(ratio, 2)
    return results


def commits(options):
    """1,000 rows a commit. Means of commits 2 to 18 and the last 17, each with maintenance."""
    results = {}
    for kind in options.sinks:
        rng = np.random.default_rng(1)
        with tempfile.TemporaryDirectory() as folder, opened(kind, folder) as sink:
            times = [
                visit(sink, Layout(), orders(np.arange(at, at + 1000), rng, at))
                for at in range(0, options.commits * 1000, 1000)
            ]
            assert count(kind, folder) == (options.commits * 1000,) * 2
        early, late = (1000 * np.mean(part, axis=0) for part in (times[1:18], times[-17:]))
        results[kind] = {
            name: {
                "early_ms": round(early[n], 1),
                "late_ms": round(late[n], 1),
                "ratio": round(late[n] / early[n], 2),
            }
            for n, name in enumerate(("commit", "with_upkeep"))
        }
    return results


def append(options):
    """Rows for each CPU second, in one commit."""
    rows, results = orders(np.arange(options.rows), np.random.default_rng(1), 0), {}
    for kind in options.sinks:
        with tempfile.TemporaryDirectory() as folder, opened(kind, folder) as sink:
            started = time.process_time()
            visit(sink, Layout(), rows)
            results[kind] = round(options.rows / (time.process_time() - started))
            assert count(kind, folder) == (options.rows, options.rows)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    runs = {run.__name__: run for run in (upsert, commits, append)}
    parser.add_argument("run", choices=runs)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--commits", type=int, default=1000)
    parser.add_argument("--sinks", nargs="+", choices=SINKS, default=SINKS)
    arguments = parser.parse_args()
    print(json.dumps(runs[arguments.run](arguments)))
