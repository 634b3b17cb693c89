"""The Delta Lake sinks: tables by path, and external tables of a Unity Catalog."""

from lakestream.tables.delta.sink import DeltaSink
from lakestream.tables.delta.unity import UnitySink

__all__ = ["DeltaSink", "UnitySink"]
