"""Sets up the process's logging: plain lines for a terminal, JSON for a pod."""

import json
import logging
import sys
import time
from datetime import UTC, datetime
from types import TracebackType

logger = logging.getLogger(__name__)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure_logging(log_format: str) -> None:
    """Logs to stderr. Other libraries log only warnings: below that, some print credentials."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if log_format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("lakestream", "lakestream_operator"):
        logging.getLogger(package).setLevel(logging.INFO)
    if log_format == "json":
        sys.excepthook = _log_crash


def log_last_words(cause: str) -> None:
    """Reports why the process ends, as one line in the format of its logging."""
    if any(isinstance(handler.formatter, _Json) for handler in logging.root.handlers):
        logger.error("%s", cause)
    else:
        print(f"lakestream: {cause}", file=sys.stderr)


def _log_crash(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
    logger.error("%s: %s", kind.__name__, error, exc_info=(kind, error, at))


_QUIET_SECONDS = 5
_warned_at: dict[str, float] = {}


def warn_rate_limited(logger: logging.Logger, kind: str, message: str, *arguments: object) -> None:
    """Warns of each kind of trouble every few seconds at most, so no client can flood the log."""
    now = time.monotonic()
    if now - _warned_at.get(kind, -_QUIET_SECONDS) >= _QUIET_SECONDS:
        _warned_at[kind] = now
        logger.warning(message, *arguments)
