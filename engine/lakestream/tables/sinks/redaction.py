"""Keeps secrets out of status messages and logs, since a sink's errors may quote them."""

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

from lakestream.api.capabilities import secrets_in
from lakestream.api.errors import LakestreamError
from lakestream.tables.sink import SinkError

_MAX_MESSAGE = 600


class Redactor:
    """Replaces every secret that it was shown, in any of its spellings, with `***`."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def remember(self, values: Mapping[str, str], all_secret: bool = False) -> None:
        """Learns the secrets within these settings, or with `all_secret` their whole values."""
        for key, value in values.items():
            found = secrets_in(key, value)
            if all_secret:
                # An OAuth2 credential is "id:secret", and is sent in halves.
                found += [value, value.strip(), *value.split(":", 1)[1:] * (key == "credential")]
            for secret in filter(str.strip, found):
                spellings = (quote(secret, safe=""), unquote(secret), repr(secret)[1:-1])
                self._secrets.update((secret, *spellings))

    def describe(self, error: BaseException) -> str:
        """Returns the error as one redacted line that is fit for a status."""
        known = isinstance(error, SinkError | LakestreamError)
        text = self.redact(str(error) if known else f"{type(error).__name__}: {error}")
        # An object's address would make the same failure look new each time.
        text = re.sub(" at 0x[0-9a-f]+", "", text)
        printable = " ".join(text.replace("\0", " ").split()).encode(errors="replace").decode()
        return printable[:_MAX_MESSAGE] or type(error).__name__

    def redact(self, text: str) -> str:
        # Arrow's Azure errors quote a URL with its SAS token, which a catalog may have vended.
        text = re.sub(r"(?<=[?&]sig=)[^&\s'\"]+", "***", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            # Replacing a short secret inside every word would both garble and reveal it.
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
        return text
