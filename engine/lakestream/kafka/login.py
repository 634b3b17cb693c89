"""Keeps one Kafka connection's SASL state. The requests that drive it are in `handlers/sasl.py`."""

from lakestream.api.access import Access
from lakestream.api.users import User
from lakestream.auth import scram
from lakestream.auth.authenticator import FAILURES, Authenticator
from lakestream.auth.login_backoff import TooManyAttempts
from lakestream.kafka.wire.errors import Disconnect


class Login:
    """Takes one connection from anonymous to a user. The connection gets one try."""

    def __init__(self, authenticator: Authenticator, address: str) -> None:
        self._authenticator = authenticator
        self._address = address
        self._challenged: tuple[scram.Exchange, User] | None = None
        self._user: User | None = None
        self.handshake_version: int | None = None  # Set once a SaslHandshake has succeeded.
        self.failed = False

    def access(self) -> Access | None:
        """Returns the caller's rules as of now, or None while it is not logged in."""
        if not self._authenticator.required:
            return self._authenticator.anyone()
        return self._authenticator.access_of(self._user) if self._user else None

    @property
    def ended(self) -> bool:
        """Whether the login failed or was revoked. The connection then has to close."""
        return self.failed or (self._user is not None and self.access() is None)

    @property
    def expects_token(self) -> bool:
        """Whether the handshake is done, and SCRAM's messages are not."""
        return self.handshake_version is not None and self._user is None and not self.failed

    async def exchange(self, token: bytes) -> bytes | None:
        """Returns the server's next SCRAM message, or None if the login has failed."""
        if self._challenged is None:
            await self._authenticator.catch_up()
            response = self._challenge(token)
        else:
            response = await self._conclude(*self._challenged, token)
        self.failed = response is None
        return response

    def _challenge(self, token: bytes) -> bytes | None:
        try:
            exchange = scram.Exchange(token)
        except ValueError:
            FAILURES.labels("kafka").inc()
            return None
        user = self._authenticator.user_or_decoy(exchange.username)
        self._challenged = exchange, user
        return exchange.challenge(user.verifier)

    async def _conclude(self, exchange: scram.Exchange, user: User, token: bytes) -> bytes | None:
        response = exchange.conclude(user.verifier, token)

        async def proven() -> User | None:
            return user if response else None

        try:
            access = await self._authenticator.attempt("kafka", self._address, user.name, proven)
        except TooManyAttempts:
            # Clients give up after an error code, and come back after a closed connection.
            raise Disconnect("too many logins from its address have failed") from None
        if access is None:
            return None
        self._user = user
        return response
