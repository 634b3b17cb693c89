"""Adds certificate authorities for every outgoing TLS connection of this process."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lakestream.api.errors import InvalidArgument
from lakestream.metadata.connections import ROOT_CERTIFICATES

# These reach OpenSSL, rustls, requests, botocore and curl.
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "CURL_CA_BUNDLE")


@contextlib.contextmanager
def trusting(folder: Path | None) -> Iterator[None]:
    """Trusts the folder's PEM files. Enter it before importing a library that reads CAs then."""
    if folder is None:
        yield
        return
    # A mounted volume keeps its history in hidden folders.
    files = [path for path in sorted(folder.glob("[!.]*")) if path.is_file()]
    if not files:
        raise InvalidArgument(f"the folder of trusted CAs, {folder}, holds no file")
    own = b"".join(map(_certificates, files))
    system = ssl.get_default_verify_paths().cafile
    with tempfile.TemporaryDirectory(prefix="lakestream-") as scratch:
        alone, bundle = Path(scratch, "own.pem"), Path(scratch, "bundle.pem")
        alone.write_bytes(own)
        bundle.write_bytes(own + (Path(system).read_bytes() if system else b""))
        os.environ.update(dict.fromkeys(_VARIABLES, str(bundle)))
        # PostgreSQL's verify-ca checks no host name, so a public CA would vouch for any server.
        ROOT_CERTIFICATES.update({"verify-ca": str(alone), "verify-full": str(bundle)})
        yield


def _certificates(path: Path) -> bytes:
    try:
        text = path.read_text("utf-8-sig", "replace").encode("ascii", "ignore").decode()
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (OSError, ValueError):
        raise InvalidArgument(f"the trusted CA {path} is not a PEM certificate") from None
    return text.encode() + b"\n"
