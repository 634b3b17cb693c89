"""One Kafka connection's SASL exchange, and the handlers of its two requests."""

import logging
from typing import TYPE_CHECKING

from lakestream.api.access import Access
from lakestream.api.users import User
from lakestream.auth import scram
from lakestream.auth.authenticator import FAILURES, WRONG_CREDENTIALS, Authenticator
from lakestream.auth.login_backoff import Throttled
from lakestream.kafka.handlers.spec import ApiSpec, RequiredAcl
from lakestream.kafka.wire.codec import Message, Reply
from lakestream.kafka.wire.errors import Code, Disconnect

if TYPE_CHECKING:
    from lakestream.kafka.context import Context

logger = logging.getLogger(__name__)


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
    ApiSpec("SaslHandshake", 0, 1, _handshake, RequiredAcl.OPEN, before_login=True),
    ApiSpec("SaslAuthenticate", 0, 2, _authenticate, RequiredAcl.OPEN, before_login=True),
)
