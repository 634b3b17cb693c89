"""Tells the metadata store's time, which all processes agree on whatever their own clocks say."""

import time


class DatabaseClock:
    """Estimates the database's clock, from its last reading and the time that has passed since."""

    def __init__(self) -> None:
        self._offset_ms = 0.0

    def now_ms(self) -> int:
        return int(time.monotonic() * 1000 + self._offset_ms)

    def set(self, database_ms: int) -> None:
        """Takes a reading that has just come from the database."""
        self._offset_ms = database_ms - time.monotonic() * 1000
