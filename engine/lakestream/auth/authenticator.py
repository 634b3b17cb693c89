"""Finds out who a caller is: by SASL on the Kafka ports, and by the same passwords over HTTP.

A name that is not a user's gets a decoy verifier, which is the same on every broker and accepts no
password. From there on both take the same path, so neither responses nor their timing tell them
apart. A login lasts while the catalog holds the verifier that it was checked against.
"""

import asyncio
import base64
import functools
import hmac
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from prometheus_client import Counter

from lakestream.api.access import Access
from lakestream.api.errors import LakestreamError
from lakestream.api.users import ITERATIONS, User, Verifier, salt_from
from lakestream.auth.login_backoff import LoginBackoff
from lakestream.storage.cluster.catalog_cache import CatalogCache

logger = logging.getLogger(__name__)

TOKEN_SECONDS = 3600
_CATCH_UP_SECONDS = 1
WRONG_CREDENTIALS = "Authentication failed: wrong user name or password"

FAILURES = Counter(
    "lakestream_authentication_failures_total", "Logins that were refused.", ["protocol"]
)
_open_access = functools.lru_cache(maxsize=1)(Access)  # Every request asks for it.


class Authenticator:
    """Checks passwords and bearer tokens against the users in the catalog.

    `secret` signs tokens and decoys. All brokers share it, and the metadata store does not hold it.
    """

    def __init__(self, catalog: CatalogCache, *, required: bool, secret: str | None) -> None:
        self.required = required
        self._catalog = catalog
        self._secret = (secret or secrets.token_hex(32)).encode()
        self._backoff = LoginBackoff()
        # HTTP presents its password with each request; only the first pays for the derivation.
        self._accepted: dict[str, bytes] = {}
        self._deriving = asyncio.Semaphore(1)

    def anyone(self) -> Access:
        """Returns the access that every caller has while authentication is off."""
        return _open_access(self._catalog.current.settings.namespace)

    def access_of(self, user: User) -> Access | None:
        """Returns the user's access as of now, or None after a new password or a deletion."""
        current = self._catalog.current.users.get(user.name)
        if current is None or (current is not user and current.verifier != user.verifier):
            return None
        return Access(current.namespace, current)

    def user_or_decoy(self, name: str) -> User:
        salt = salt_from(self._sign(b"salt", name.encode()).hex())
        decoy = User(name, "", Verifier(salt, ITERATIONS, secrets.token_bytes(64), bytes(64)))
        return self._catalog.current.users.get(name, decoy)

    async def catch_up(self) -> None:
        """Learns of a user that was just declared through another broker, if the store answers."""
        with suppress(LakestreamError, TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._catalog.refresh()

    async def attempt(
        self, protocol: str, address: str, name: str, proven: Callable[[], Awaitable[User | None]]
    ) -> Access | None:
        """Runs `proven` under the login backoff, or raises `TooManyAttempts` instead."""

        async def check() -> Access | None:
            user = await proven()
            return self.access_of(user) if user else None

        access = await self._backoff.attempt(address, name, check)
        if access is None:
            FAILURES.labels(protocol).inc()
            # An unknown name is not logged: it may be a password in the wrong field.
            shown = name if name in self._catalog.current.users else "an unknown user"
            logger.info("Refused a %s login as %s from %s", protocol, shown, address)
        return access

    async def by_password(self, address: str, name: str, password: bytes) -> Access | None:
        def fingerprint(user: User) -> bytes:
            return self._sign(b"password", user.verifier.stored_key, password)

        async def proven() -> User | None:
            user = self.user_or_decoy(name)
            if not hmac.compare_digest(self._accepted.get(name, b""), fingerprint(user)):
                await self.catch_up()
                user = self.user_or_decoy(name)
                async with self._deriving:
                    if not await asyncio.to_thread(user.verifier.accepts, password):
                        return None
                self._accepted[name] = fingerprint(user)
            return user

        return await self.attempt("http", address, name, proven)

    def issue_token(self, user: User | None) -> str:
        """Makes a bearer token that any broker accepts until it expires or the password changes.

        Without authentication nobody has proved anything, so the token is worth nothing.
        """
        return self._token(user, int(time.time()) + TOKEN_SECONDS) if user else "anonymous"

    def by_token(self, token: str) -> Access | None:
        try:
            name, expiry, _ = token.split(".")
            user = self.user_or_decoy(bytes.fromhex(name).decode())
            genuine = hmac.compare_digest(self._token(user, int(expiry)).encode(), token.encode())
        except ValueError:
            genuine = False
        if genuine and time.time() < int(expiry):
            return self.access_of(user)
        FAILURES.labels("http").inc()
        return None

    def _token(self, user: User, expiry: int) -> str:
        payload = f"{user.name.encode().hex()}.{expiry}"
        signature = self._sign(b"token", user.verifier.stored_key, payload.encode())
        return f"{payload}.{base64.urlsafe_b64encode(signature).decode().rstrip('=')}"

    def _sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self._secret, b"\0".join(parts), "sha256")
