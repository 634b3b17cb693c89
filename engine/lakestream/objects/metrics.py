"""Measures the duration and the failures of calls to an object store."""

import contextlib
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
    try:
        with SECONDS.labels(call).time():
            yield
    except StoreUnavailable:
        FAILURES.labels(call).inc()
        raise
