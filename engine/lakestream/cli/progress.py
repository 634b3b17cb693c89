"""Shows how far a long command has come: as a bar on a terminal, and otherwise as lines."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

_LINE_SECONDS = 5


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes what is being done, how much is done, and of how much."""
    console, last_line = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)

        def show(what: str, done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, description=what, completed=done, total=total)
            if not console.is_terminal and time.monotonic() - last_line >= _LINE_SECONDS:
                last_line = time.monotonic()
                console.print(f"{what}: {done} of {total}" if total > 1 else what)

        yield show
