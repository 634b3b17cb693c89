"""Measures how long ago an OffsetCommit arrived, so that a late one cannot undo a newer one.

A broker that was frozen, or cut off from the store, may hold a commit that its client has given up
on and has followed with a later one through another broker. The kernel knows what the process
missed: when the connection's last bytes came, and whether the client has hung up.
"""

import math
import socket
import struct
import sys
import time
from collections.abc import Callable

_TCP_INFO = struct.Struct("B51xI")  # Linux's tcpi_state and tcpi_last_data_recv.
_ESTABLISHED = 1


def age_of_request(connection: socket.socket) -> Callable[[], float]:
    """Returns a clock of the milliseconds since arrival, which is infinite once the client left."""
    arrived_at = time.monotonic() * 1000 - _silence(connection)
    return lambda: max(time.monotonic() * 1000 - arrived_at, _silence(connection))


def _silence(connection: socket.socket) -> float:
    if sys.platform != "linux":
        return 0
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:
        return math.inf
    state, silent_ms = _TCP_INFO.unpack(info)
    return silent_ms if state == _ESTABLISHED else math.inf
