"""The flags that several commands share. Each is also a LAKESTREAM_* variable."""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from lakestream.api import units
from lakestream.api.errors import InvalidArgument

_T = TypeVar("_T", int, float)


class LogFormats(StrEnum):
    """The values of `--log-format`."""

    TEXT = "text"
    JSON = "json"


def flag(name: str, description: str, **settings: Any) -> Any:
    """Declares `--name`, which is also read from the variable LAKESTREAM_NAME."""
    variable = f"LAKESTREAM_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=description, **settings)


def port(name: str, description: str) -> Any:
    return flag(name, description, min=0, max=65535, metavar="PORT")


def within(name: str, text: str, read: Callable[[str], _T], low: str, high: str) -> _T:
    """Reads a flag that holds a duration or a size, and checks that it is from `low` to `high`."""
    try:
        value = read(text)
    except InvalidArgument as error:
        raise InvalidArgument(f"--{name}: {error}") from None
    if not read(low) <= value <= read(high):
        raise InvalidArgument(f"--{name} is {text}; it must be from {low} to {high}")
    return value


def http_url(name: str, text: str | None) -> str | None:
    """Checks a flag that holds a URL. The error does not quote it, since it may hold a password."""
    if text and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", text):
        raise InvalidArgument(f"--{name} must be http://HOST or https://HOST, with no login in it")
    return text or None


def interval_of(text: str) -> float:
    return within("interval", text, units.seconds, "1ms", "365d")


def grace_period_of(text: str) -> float:
    return within("grace-period", text, units.seconds, "0s", "3650d")


METADATA = flag("metadata", "sqlite:///FILE or postgresql://HOST/DATABASE.", metavar="URL")
STORAGE = flag("storage", "file://FOLDER, or s3://, gs:// or az://BUCKET/PATH.", metavar="URL")

Metadata = Annotated[str, METADATA]
Storage = Annotated[str, STORAGE]
Host = Annotated[str, flag("host", "The address to listen on.", metavar="ADDRESS")]
KafkaPort = Annotated[int, port("kafka-port", "For Kafka clients that can reach each broker.")]
ExternalPort = Annotated[int | None, port("external-port", "For Kafka clients behind one address.")]
HttpPort = Annotated[int, port("http-port", "For /v1, /registry and /iceberg.")]
MetricsPort = Annotated[int, port("metrics-port", "For /metrics, /healthz and /readyz.")]
LogFormat = Annotated[LogFormats, flag("log-format", "Lines to read, or JSON for a collector.")]
TrustedCAs = Annotated[
    Path | None, flag("trusted-cas", "PEM files to trust for outgoing TLS.", metavar="FOLDER")
]
