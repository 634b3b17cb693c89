"""Reads a mirror's secrets from its file, anew for each connection, so that they can be rotated."""

import json
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lakestream.api import mirrors
from lakestream.api.mirrors import Mirror
from lakestream.mirror.source.errors import SourceError


def read_secrets(folder: Path | None, mirror: Mirror, *, of_registry: bool) -> dict[str, str]:
    """Returns the secrets of the brokers, or those of the registry without their prefix."""
    keys = [k for k in mirror.source.secret_keys if k.startswith(mirrors.REGISTRY) == of_registry]
    if not keys:
        return {}
    try:
        given = json.loads((folder / f"{mirror.name}.json").read_bytes()) if folder else {}
        return {key.removeprefix(mirrors.REGISTRY): str(given[key]) for key in keys}
    except (OSError, ValueError, LookupError, TypeError):
        raise SourceError(
            f"the mirror's secrets ({', '.join(keys)}) have not reached its process"
        ) from None


def tls_context(secrets: Mapping[str, str]) -> ssl.SSLContext:
    """Trusts the given CA alone, or else what the process trusts. Host names are checked."""
    authority = secrets.get(mirrors.CA)
    try:
        text = authority and authority.encode("ascii", "ignore").decode()
        if text == "":
            raise ValueError
        context = ssl.create_default_context(cadata=text)
    except (ssl.SSLError, ValueError):
        raise SourceError(f"{mirrors.CA} is not a PEM certificate") from None
    # Java accepts a CA without the extensions that the strict rules demand, as keytool makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if mirrors.CERTIFICATE in secrets:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8"
        ) as file:  # OpenSSL takes only paths.
            parts = secrets[mirrors.CERTIFICATE], secrets.get(mirrors.PRIVATE_KEY, "")
            file.write("\n".join(part.removeprefix("\ufeff") for part in parts))
            file.flush()
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                raise SourceError(
                    f"{mirrors.CERTIFICATE} and {mirrors.PRIVATE_KEY} are not a PEM certificate "
                    "and its unencrypted key"
                ) from None
    return context
