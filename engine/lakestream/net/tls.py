"""The server side of TLS, shared by every listener.

The certificate's files are looked at on each handshake, so a renewed one is served to the next
client. Open connections keep theirs. A pair that does not load, as while its two files are being
replaced, never displaces a working one.
"""

import logging
import ssl
from pathlib import Path

from prometheus_client import Counter

from lakestream.api.errors import InvalidArgument
from lakestream.net.handshakes import Handshakes

logger = logging.getLogger(__name__)

RELOADS = Counter(
    "lakestream_tls_reloads_total", "Changes of the certificate's files, by outcome.", ["outcome"]
)


class Tls:
    """Serves `tls.crt` and `tls.key` of the folder, and follows their renewal."""

    def __init__(self, folder: Path) -> None:
        self._chain, self._key = folder / "tls.crt", folder / "tls.key"
        self._seen = self._files()
        self.context = self._latest = self._load()  # Each handshake starts with `context`.
        # OpenSSL calls this on every handshake, also when the client names no server.
        self.context.sni_callback = self._serve
        self.handshakes = Handshakes()

    def _serve(self, connection: ssl.SSLObject | ssl.SSLSocket, _name: object, _: object) -> None:
        files = self._files()
        if files != self._seen:
            self._seen = files
            try:
                self._latest = self._load()
            except InvalidArgument as error:
                RELOADS.labels("failed").inc()
                logger.warning("%s; the previous certificate stays in use", error)
            else:
                RELOADS.labels("loaded").inc()
                logger.info("Serving the renewed certificate %s", self._chain)
        connection.context = self._latest

    def _files(self) -> tuple[bytes, bytes] | None:
        # Contents, not times: two writes can share a timestamp, and reading costs far less than
        # the handshake.
        try:
            return self._chain.read_bytes(), self._key.read_bytes()
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION  # It would be a handshake without a slot.
        try:
            # Without a password, OpenSSL would ask for an encrypted key's on the terminal.
            context.load_cert_chain(self._chain, self._key, password="")
        except OSError as error:
            raise InvalidArgument(
                f"Cannot serve TLS: {self._chain} and {self._key} must be a PEM certificate and "
                f"its unencrypted key ({error})"
            ) from None
        return context
