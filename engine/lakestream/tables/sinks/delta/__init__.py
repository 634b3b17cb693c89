"""The Delta Lake sinks: tables by path, and external tables of a Unity Catalog."""
