"""The certificate that each port serves, and its renewal while the broker runs."""

import select
import socket
import ssl

import pytest

from lakestream.api.errors import InvalidArgument
from lakestream.kafka.limits import Limits
from lakestream.net import handshakes
from lakestream.net.tls import Tls
from tests.support.brokers import ThreadBroker, running_cluster
from tests.support.security import Authority
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire


def served_name(authority, port):
    with (
        socket.create_connection(("127.0.0.1", port), DEADLINE) as plain,
        authority.client_context().wrap_socket(plain, server_hostname="127.0.0.1") as secured,
    ):
        return secured.getpeercert()["subject"][0][0][1]


def project(folder, authority, name):
    """Replaces the pair as the kubelet does: by turning one link to a new folder."""
    authority.issue_into(folder / name, name)
    (folder / "next").symlink_to(name)
    (folder / "next").replace(folder / "..data")
    for file in ("tls.crt", "tls.key"):
        if not (folder / file).is_symlink():
            (folder / file).symlink_to(f"..data/{file}")


def test_every_port_follows_a_renewal_and_outlasts_a_bad_one(
    embedded_stores, authority, tmp_path, caplog
):
    project(tmp_path, authority, "first")
    with running_cluster(embedded_stores, count=1, tls_dir=tmp_path, external_port=0) as cluster:
        (broker,) = cluster.brokers
        ports = tuple(broker.ports)

        def served(by=authority):
            return {served_name(by, port) for port in ports}

        with Wire(broker.address, tls=authority.client_context()) as connected:
            assert served() == {"first"}
            project(tmp_path, authority, "second")
            assert served() == {"second"}

            successor = Authority(tmp_path / "successor")
            certificate, key = successor.issue("third")
            (tmp_path / "tls.crt").write_bytes(certificate)
            assert served() == {"second"}
            assert "the previous certificate stays in use" in caplog.text
            (tmp_path / "tls.key").write_bytes(key)
            assert served(by=successor) == {"third"}
            with pytest.raises(ssl.SSLCertVerificationError):
                served()
            assert connected.call("ApiVersions", 3).error_code == 0


def test_a_stalled_handshake_gives_its_turn_to_a_client_of_any_port(
    embedded_stores, authority, tmp_path, monkeypatch
):
    monkeypatch.setattr(handshakes, "MAX_HANDSHAKES", 1)
    monkeypatch.setattr(handshakes, "PATIENCE_SECONDS", 0.01)
    settings = {"tls_dir": authority.issue_into(tmp_path), "limits": Limits(login_seconds=600)}
    with ThreadBroker(embedded_stores, **settings) as broker, Wire(broker.address) as stalled:
        stalled.socket.sendall(b"\x16\x03\x01")

        def displaced():
            assert served_name(authority, broker.ports.http) == "server"
            return select.select([stalled.socket], [], [], 0)[0]

        # The client may get the only turn first, and then it is the one that is cut off.
        until(displaced, ignoring=(OSError,))
        assert stalled.is_closed_by_broker()


@pytest.mark.parametrize("damage", ["missing", "not PEM", "another key"])
def test_a_bad_pair_at_start_is_refused_by_file_name(authority, tmp_path, damage):
    key = authority.issue_into(tmp_path) / "tls.key"
    if damage == "missing":
        key.unlink()
    else:
        key.write_bytes(b"text" if damage == "not PEM" else authority.issue()[1])
    with pytest.raises(InvalidArgument, match=r"tls\.key must be a PEM certificate"):
        Tls(tmp_path)
