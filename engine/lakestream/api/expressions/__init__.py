"""The SQL expressions of a policy. DuckDB parses them, and is loaded only once there is one."""
