"""The two ways of logging in to the HTTP port: as the admin, and as a user.

A login's `check` gives None for wrong credentials, and raises `TooManyAttempts` when the client's
address has failed too often. `scheme` and `credentials` word the 401 response. A `trusted` client
may send larger bodies, waits for no other request, and is not charged for memory.
"""

import base64
import hmac
from urllib.parse import parse_qsl

from aiohttp import web

from lakestream.api.access import Access
from lakestream.api.units import KIB
from lakestream.auth.authenticator import FAILURES, TOKEN_SECONDS, WRONG_CREDENTIALS, Authenticator
from lakestream.auth.login_backoff import LoginBackoff, TooManyAttempts

MAX_TOKEN_REQUEST_BYTES = 16 * KIB

# Iceberg's Java client renews a token by exchange, and presents its password again for that.
_GRANTS = ("client_credentials", "urn:ietf:params:oauth:grant-type:token-exchange")

# What the client may do. The server sets it, and refuses those that did not log in.
ACCESS = web.RequestKey("access", Access)


class AdminLogin:
    """Accepts the admin token and nothing else. With no token set, it accepts nobody."""

    scheme, credentials, trusted = "Bearer", "the admin token", True

    def __init__(self, authenticator: Authenticator, admin_token: str | None) -> None:
        self._authenticator = authenticator
        self._admin_token = (admin_token or "").strip().encode()
        self._backoff = LoginBackoff()

    async def check(self, request: web.Request) -> Access | None:
        scheme, token = _authorization(request)
        if scheme != "bearer" or not token:
            return None

        async def compare() -> Access | None:
            if hmac.compare_digest(token, self._admin_token):
                return self._authenticator.anyone()
            FAILURES.labels("admin").inc()
            return None

        return await self._backoff.attempt(request.remote or "", "", compare)


class UserLogin:
    """Accepts a user's password as HTTP Basic, or a token that was issued for it."""

    scheme, credentials, trusted = "Basic", "a valid user name and password", False

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    async def check(self, request: web.Request) -> Access | None:
        if not self._authenticator.required:
            return self._authenticator.anyone()
        scheme, value = _authorization(request)
        if scheme == "bearer":
            return self._authenticator.by_token(value.decode(errors="replace"))
        if (credentials := _basic(request)) is None:
            return None
        return await self._authenticator.by_password(request.remote or "", *credentials)

    async def issue_token(self, request: web.Request) -> web.Response:
        """Answers OAuth2's client credentials grant, the only login of most Iceberg clients.

        The client id is the user's name.
        """
        form = dict(parse_qsl((await request.read()).decode(errors="replace")))
        if form.get("grant_type") not in _GRANTS:
            return _oauth_error(400, "unsupported_grant_type", "Use client_credentials")
        in_form = form.get("client_id", ""), form.get("client_secret", "").encode()
        name, password = _basic(request) or in_form
        authenticator, address = self._authenticator, request.remote or ""
        access = None if authenticator.required else authenticator.anyone()
        if authenticator.required and password:
            try:
                access = await authenticator.by_password(address, name, password)
            except TooManyAttempts:
                return _oauth_error(429, "invalid_client", "Too many failed logins; try later")
        if access is None:
            return _oauth_error(401, "invalid_client", WRONG_CREDENTIALS)
        grant = {
            "access_token": authenticator.issue_token(access.user),
            "token_type": "bearer",
            "expires_in": TOKEN_SECONDS,
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }
        return web.json_response(grant, headers={"Cache-Control": "no-store"})


def _authorization(request: web.Request) -> tuple[str, bytes]:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower(), value.strip().encode(errors="surrogateescape")


def _basic(request: web.Request) -> tuple[str, bytes] | None:
    scheme, value = _authorization(request)
    try:
        name, colon, password = base64.b64decode(value).partition(b":")
    except ValueError:
        return None
    return (name.decode(errors="replace"), password) if scheme == "basic" and colon else None


def _oauth_error(status: int, error: str, description: str) -> web.Response:
    return web.json_response({"error": error, "error_description": description}, status=status)
