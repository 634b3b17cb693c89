"""Runs each call into a sink on a thread of its own, so that a hung one uses up no shared pool."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from lakestream.tables.sink import SinkUnavailable

_P = ParamSpec("_P")
_T = TypeVar("_T")

# For a sink that breaks its promise of timeouts. Its late commit is safe: it asserts its base.
_GIVE_UP_SECONDS = 1800
_STOP_SECONDS = 10


async def run_in_own_thread(act: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Awaits a blocking call. If cancelled, it first gives the call a few seconds to end."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(act(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:  # A panic in a library written in Rust.
            outcome.set_exception(SinkUnavailable(f"{type(error).__name__}: {error}"))

    running = asyncio.wrap_future(outcome)
    running.add_done_callback(lambda done: done.cancelled() or done.exception())
    threading.Thread(target=run, name="sink", daemon=True).start()
    try:
        await asyncio.wait([running], timeout=_GIVE_UP_SECONDS)
    except asyncio.CancelledError:
        # A commit under way may need the stores, which close once this returns.
        await asyncio.wait([running], timeout=_STOP_SECONDS)
        raise
    if not running.done():
        raise SinkUnavailable(f"no answer in {_GIVE_UP_SECONDS} seconds")
    return running.result()
