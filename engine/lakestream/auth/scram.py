"""Implements the server's half of a SCRAM-SHA-512 exchange (RFC 5802), without I/O.

Nothing that a client sent is put in an error: a confused client may have sent its password.
"""

import base64
import hashlib
import hmac
import re
import secrets

from lakestream.api.units import KIB
from lakestream.api.users import Verifier

MECHANISM = "SCRAM-SHA-512"
MAX_MESSAGE_BYTES = 4 * KIB

_NAME = rb"(?:[^\0=,]|=2C|=3D)+"
_EXTENSIONS = rb"(?:,[A-Za-z]+=[^\0,]*)*?"
# "y" says that the client could bind to the channel, and has seen that this server cannot.
_FIRST = re.compile(
    rb"(?P<header>[ny],(?:a=(?P<acting>%s))?,)(?P<bare>n=(?P<name>%s),r=(?P<nonce>[!-+\--~]+)%s)"
    % (_NAME, _NAME, _EXTENSIONS)
)
_FINAL = re.compile(
    rb"(?P<bare>c=(?P<header>[^,]+),r=(?P<nonce>[^,]+)%s),p=(?P<proof>[A-Za-z0-9+/]{86}==)"
    % _EXTENSIONS
)


class Exchange:
    """One login, begun by the client's first message. Raises ValueError if that is malformed."""

    def __init__(self, client_first: bytes) -> None:
        first = _parse(_FIRST, client_first)
        if first is None or first["acting"] not in (None, first["name"]):
            raise ValueError(f"not the first message of {MECHANISM}")
        name = first["name"].replace(b"=2C", b",").replace(b"=3D", b"=")
        self.username = name.decode(errors="replace")
        self._first = first
        self._nonce = first["nonce"] + secrets.token_urlsafe(24).encode()

    def challenge(self, verifier: Verifier) -> bytes:
        salt = base64.b64encode(verifier.salt)
        return b"r=%s,s=%s,i=%d" % (self._nonce, salt, verifier.iterations)

    def conclude(self, verifier: Verifier, client_final: bytes) -> bytes | None:
        """Returns the server's last message if the client proved its password, or else None."""
        final = _parse(_FINAL, client_final)
        if final is None or final["header"] != base64.b64encode(self._first["header"]):
            return None
        # librdkafka before 2.6.1 puts its own nonce in front of the combined one once more.
        if final["nonce"] not in (self._nonce, self._first["nonce"] + self._nonce):
            return None
        signed = b",".join((self._first["bare"], self.challenge(verifier), final["bare"]))
        signature = hmac.digest(verifier.stored_key, signed, "sha512")
        proof = base64.b64decode(final["proof"])
        client_key = bytes(a ^ b for a, b in zip(proof, signature, strict=True))
        if not hmac.compare_digest(hashlib.sha512(client_key).digest(), verifier.stored_key):
            return None
        return b"v=" + base64.b64encode(hmac.digest(verifier.server_key, signed, "sha512"))


def _parse(pattern: re.Pattern[bytes], message: bytes) -> re.Match[bytes] | None:
    return pattern.fullmatch(message) if len(message) <= MAX_MESSAGE_BYTES else None
