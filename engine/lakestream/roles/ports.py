"""Says which flag to change when a port cannot be opened."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from lakestream.api.errors import InvalidArgument


@contextlib.contextmanager
def binding(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unknown = isinstance(error, socket.gaierror)
        # The standard library's own text repeats the address.
        cause = os.strerror(error.errno) if error.errno and not unknown else error.strerror or error
        if unknown or error.errno in (None, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            flag = "--host"
        raise InvalidArgument(
            f"cannot listen on {host}:{port} ({cause}); choose another {flag}"
        ) from None
