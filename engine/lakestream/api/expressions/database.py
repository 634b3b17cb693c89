"""The empty DuckDB database in which expressions are parsed and evaluated."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_AT_START: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,  # Only the caller's.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_SETTINGS = """
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL Calendar = 'gregorian';
    SET GLOBAL ieee_floating_point_ops = false;
    -- These would move parts of an expression out of the TRY or CASE that guards them.
    SET GLOBAL disabled_optimizers = 'common_subexpressions,in_clause';
    SET GLOBAL enable_external_access = false;
    SET GLOBAL lock_configuration = true;
"""


def connect() -> "DuckDBPyConnection":
    """Returns a connection for one thread, which reaches no file, network or setting."""
    return _database().cursor()


@functools.cache
def _database() -> "DuckDBPyConnection":
    import duckdb

    return duckdb.connect(":memory:", config=_AT_START).execute(_SETTINGS)
