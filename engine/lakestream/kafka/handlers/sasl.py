"""Handles SaslHandshake and SaslAuthenticate.

After SaslHandshake v1, SCRAM's messages travel in SaslAuthenticate (KIP-152). After v0 they travel
as bare frames, which the dispatcher passes to the connection's `Login` itself.
"""

from lakestream.auth.authenticator import WRONG_CREDENTIALS
from lakestream.auth.scram import MECHANISM
from lakestream.kafka.context import Context
from lakestream.kafka.wire.codec import Message, Response
from lakestream.kafka.wire.errors import Code


async def handshake(context: Context, request: Message, version: int) -> Response:
    login, required = context.client.login, context.broker.authenticator.required
    if not required or login.handshake_version is not None:
        code = Code.ILLEGAL_SASL_STATE
    elif request.mechanism != MECHANISM:
        code = Code.UNSUPPORTED_SASL_MECHANISM
    else:
        code, login.handshake_version = Code.NONE, version
    login.failed = code is not Code.NONE
    return {"error_code": code, "mechanisms": [MECHANISM] if required else []}


async def authenticate(context: Context, request: Message, version: int) -> Response:
    login = context.client.login
    if not login.expects_token:
        login.failed = True
        why = "SaslAuthenticate comes after SaslHandshake, once for each connection"
        return {"error_code": Code.ILLEGAL_SASL_STATE, "error_message": why}
    if (token := await login.exchange(request.auth_bytes)) is None:
        return {"error_code": Code.SASL_AUTHENTICATION_FAILED, "error_message": WRONG_CREDENTIALS}
    return {"auth_bytes": token}
