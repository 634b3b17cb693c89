import errno
import socket
from unittest import mock

import pytest

from lakestream.api.errors import InvalidArgument
from lakestream.net.acceptor import bind


def test_a_busy_port_names_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host, port = taken.getsockname()
        with pytest.raises(InvalidArgument) as refusal:
            bind(host, port, "--http-port")
    assert str(refusal.value) == (
        f"cannot listen on {host}:{port} (Address already in use); choose another --http-port"
    )


@pytest.mark.parametrize(
    "error", [socket.gaierror(-2, "Name or service not known"), OSError(errno.EADDRNOTAVAIL, "")]
)
def test_an_address_that_is_not_this_machines_blames_the_host(error, monkeypatch):
    monkeypatch.setattr(socket, "create_server", mock.Mock(side_effect=error))
    with pytest.raises(InvalidArgument, match="another --host"):
        bind("x", 1, "--http-port")
