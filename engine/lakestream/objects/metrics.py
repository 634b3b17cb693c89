"""Metrics of the calls to an object store."""

import contextlib
import time
from collections.abc import Iterator

from prometheus_client import Counter, Histogram

from lakestream.api.errors import StoreUnavailable

SECONDS = Histogram(
    "lakestream_object_store_call_duration_seconds", "Calls to the object store.", ["call"]
)
FAILURES = Counter(
    "lakestream_object_store_failures_total", "Calls to the object store that failed.", ["call"]
)


@contextlib.contextmanager
def measured(call: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    except StoreUnavailable:
        FAILURES.labels(call).inc()
        raise
    finally:
        SECONDS.labels(call).observe(time.perf_counter() - started)
