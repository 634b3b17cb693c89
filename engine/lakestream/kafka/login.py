"""Who a caller is: SASL on the Kafka ports, and the same passwords over HTTP.

A name that is not a user's gets a decoy verifier, which is the same on every broker and accepts no
password. From there on both take the same path, so neither the answers nor their timing tell them
apart. A login lasts while the catalog holds the verifier that it was checked against.
"""

import asyncio
import base64
import hmac
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from prometheus_client import Counter

from lakestream.api.access import Access
from lakestream.api.errors import LakestreamError
from lakestream.api.users import ITERATIONS, User, Verifier, salt_from
from lakestream.auth import scram
from lakestream.auth.login_backoff import Throttle, Throttled
from lakestream.kafka.handlers.spec import Api, Rule
from lakestream.kafka.wire.codec import Message, Reply
from lakestream.kafka.wire.errors import Code, Disconnect

if TYPE_CHECKING:
    from lakestream.kafka.context import Context
    from lakestream.storage.engine import Engine

logger = logging.getLogger(__name__)

TOKEN_SECONDS = 3600
_CATCH_UP_SECONDS = 1
WRONG_CREDENTIALS = "Authentication failed: wrong user name or password"

FAILURES = Counter(
    "lakestream_authentication_failures_total", "Logins that were refused.", ["protocol"]
)


class Authenticator:
    """`secret` is one that all brokers share and the metadata store does not hold."""

    def __init__(self, engine: "Engine", *, required: bool, secret: str | None) -> None:
        self.required = required
        self._catalog = engine.catalog
        self._secret = (secret or secrets.token_hex(32)).encode()
        self._throttle = Throttle()
        # HTTP presents its password with each request; only the first pays for the derivation.
        self._accepted: dict[str, bytes] = {}
        self._deriving = asyncio.Semaphore(1)

    def login(self, address: str) -> "Login":
        return Login(self, address)

    def anyone(self) -> Access:
        """What every caller gets while authentication is off."""
        return Access(self._catalog.current.settings.namespace)

    def still(self, user: User) -> Access | None:
        """The user's access as of now, or None after a rotation or deletion."""
        current = self._catalog.current.users.get(user.name)
        if current is None or (current is not user and current.verifier != user.verifier):
            return None
        return Access(current.namespace, current)

    def candidate(self, name: str) -> User:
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
        """Raises `Throttled` when the attempt was not looked at."""

        async def check() -> Access | None:
            user = await proven()
            return self.still(user) if user else None

        access = await self._throttle.attempt(address, name, check)
        if access is None:
            FAILURES.labels(protocol).inc()
            # A name that is nobody's may be a password in the wrong field.
            shown = name if name in self._catalog.current.users else "an unknown user"
            logger.info("Refused a %s login as %s from %s", protocol, shown, address)
        return access

    async def by_password(self, address: str, name: str, password: bytes) -> Access | None:
        def fingerprint(user: User) -> bytes:
            return self._sign(b"password", user.verifier.stored_key, password)

        async def proven() -> User | None:
            user = self.candidate(name)
            if not hmac.compare_digest(self._accepted.get(name, b""), fingerprint(user)):
                await self.catch_up()
                user = self.candidate(name)
                async with self._deriving:
                    if not await asyncio.to_thread(user.verifier.accepts, password):
                        return None
                self._accepted[name] = fingerprint(user)
            return user

        return await self.attempt("http", address, name, proven)

    def issue_token(self, user: User | None) -> str:
        """A bearer token that any broker accepts until it expires or the password changes.

        Without authentication nobody has proved anything, so the token is worth nothing.
        """
        return self._token(user, int(time.time()) + TOKEN_SECONDS) if user else "anonymous"

    def by_token(self, token: str) -> Access | None:
        try:
            name, expiry, _ = token.split(".")
            user = self.candidate(bytes.fromhex(name).decode())
            genuine = hmac.compare_digest(self._token(user, int(expiry)).encode(), token.encode())
        except ValueError:
            genuine = False
        if genuine and time.time() < int(expiry):
            return self.still(user)
        FAILURES.labels("http").inc()
        return None

    def _token(self, user: User, expiry: int) -> str:
        claim = f"{user.name.encode().hex()}.{expiry}"
        signature = self._sign(b"token", user.verifier.stored_key, claim.encode())
        return f"{claim}.{base64.urlsafe_b64encode(signature).decode().rstrip('=')}"

    def _sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self._secret, b"\0".join(parts), "sha256")


class Login:
    """One Kafka connection's way from anonymous to a user. It gets one try."""

    def __init__(self, authenticator: Authenticator, address: str) -> None:
        self._authenticator = authenticator
        self._address = address
        self._handshake: int | None = None  # Its version.
        self._challenged: tuple[scram.Exchange, User] | None = None
        self._user: User | None = None
        self._failed = False

    def access(self) -> Access | None:
        if not self._authenticator.required:
            return self._authenticator.anyone()
        return self._authenticator.still(self._user) if self._user else None

    @property
    def ended(self) -> bool:
        """Whether the connection has to close, once its answers are sent."""
        return self._failed or (self._user is not None and self.access() is None)

    @property
    def expects_token(self) -> bool:
        """After SaslHandshake v0, SCRAM's messages come as bare frames."""
        return self._handshake == 0 and self._user is None and not self._failed

    def handshake(self, mechanism: str, version: int) -> Reply:
        if not self._authenticator.required or self._handshake is not None:
            code = Code.ILLEGAL_SASL_STATE
        elif mechanism != scram.MECHANISM:
            code = Code.UNSUPPORTED_SASL_MECHANISM
        else:
            code, self._handshake = Code.NONE, version
        self._failed = code is not Code.NONE
        mechanisms = [scram.MECHANISM] if self._authenticator.required else []
        return {"error_code": code, "mechanisms": mechanisms}

    async def authenticate(self, message: bytes) -> Reply:
        if self._handshake is None or self._user is not None or self._failed:
            self._failed = True
            why = "SaslAuthenticate comes after SaslHandshake, once for each connection"
            return {"error_code": Code.ILLEGAL_SASL_STATE, "error_message": why}
        if (answer := await self.exchange(message)) is None:
            return {
                "error_code": Code.SASL_AUTHENTICATION_FAILED,
                "error_message": WRONG_CREDENTIALS,
            }
        return {"auth_bytes": answer}

    async def exchange(self, message: bytes | memoryview) -> bytes | None:
        """The answer to one of SCRAM's messages, or None if the login has failed."""
        if self._challenged is None:
            await self._authenticator.catch_up()
            answer = self._challenge(bytes(message))
        else:
            answer = await self._conclude(*self._challenged, bytes(message))
        self._failed = answer is None
        return answer

    def _challenge(self, message: bytes) -> bytes | None:
        try:
            exchange = scram.Exchange(message)
        except ValueError:
            FAILURES.labels("kafka").inc()
            return None
        user = self._authenticator.candidate(exchange.username)
        self._challenged = exchange, user
        return exchange.challenge(user.verifier)

    async def _conclude(self, exchange: scram.Exchange, user: User, message: bytes) -> bytes | None:
        answer = exchange.conclude(user.verifier, message)

        async def proven() -> User | None:
            return user if answer else None

        try:
            access = await self._authenticator.attempt("kafka", self._address, user.name, proven)
        except Throttled:
            # Clients give up after a refusal, and come back after a closed connection.
            raise Disconnect("too many logins from its address have failed") from None
        if access is None:
            return None
        self._user = user
        return answer


async def _handshake(context: "Context", request: Message, version: int) -> Reply:
    return context.login.handshake(request.mechanism, version)


async def _authenticate(context: "Context", request: Message, version: int) -> Reply:
    return await context.login.authenticate(request.auth_bytes)


APIS = (
    Api("SaslHandshake", 0, 1, _handshake, Rule.OPEN, before_login=True),
    Api("SaslAuthenticate", 0, 2, _authenticate, Rule.OPEN, before_login=True),
)
