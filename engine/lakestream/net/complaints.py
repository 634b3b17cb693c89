"""Warnings that a peer can cause."""

import logging
import time

_QUIET_SECONDS = 5
_complained_at: dict[str, float] = {}


def complain(logger: logging.Logger, kind: str, message: str, *arguments: object) -> None:
    """Warns of each kind of trouble every few seconds at most, so no client can flood the log."""
    now = time.monotonic()
    if now - _complained_at.get(kind, -_QUIET_SECONDS) >= _QUIET_SECONDS:
        _complained_at[kind] = now
        logger.warning(message, *arguments)
