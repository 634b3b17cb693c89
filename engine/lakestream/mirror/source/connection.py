"""One connection to a broker of the source: TLS, the login, and one request at a time."""

import asyncio
import math
import os
import ssl
import struct
import time
from collections.abc import Callable, Mapping
from typing import Any

from lakestream.api import mirrors
from lakestream.api.mirrors import Mechanism, Source
from lakestream.api.units import MIB
from lakestream.kafka.wire import codec
from lakestream.kafka.wire.codec import Message
from lakestream.kafka.wire.errors import Code
from lakestream.mirror.source.errors import SourceError, code_name
from lakestream.mirror.source.secrets import tls_context

MAX_RESPONSE_BYTES = 128 * MIB
MAX_SILENCE_SECONDS = 15

# All that a mirror can send, with the versions that it speaks. None of these changes the source:
# from v4 on, Metadata can forbid the creation of topics.
_VERSIONS = {
    "ApiVersions": (0, 0),
    "SaslHandshake": (1, 1),
    "SaslAuthenticate": (0, 1),
    "Metadata": (4, 12),
    "Fetch": (5, 13),
    "ListOffsets": (2, 6),
    "OffsetForLeaderEpoch": (3, 4),  # Before v3 it needs the rights of a broker.
    "DescribeConfigs": (1, 4),
    "ListGroups": (0, 4),
    "DescribeGroups": (0, 5),
    "ConsumerGroupDescribe": (0, 1),
    "OffsetFetch": (2, 7),
}
_CLIENT_ID = b"lakestream-mirror"
_HEADER = struct.Struct(">ihhih")
_ELEMENTS = 4_000_000
_SESSION_SHARE = 0.7  # Of a login's lifetime, after which it connects anew.
_TLS_RECORD = b"\x15\x03", b"\x16\x03"

Address = tuple[str, int]


class Connection:
    """Connects on first use, and again after any failure. Every failure is a `SourceError`."""

    def __init__(
        self, address: Address, source: Source, secrets: Callable[[], Mapping[str, str]]
    ) -> None:
        self._address, self._source, self._secrets = address, source, secrets
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._offered: dict[int, tuple[int, int]] = {}
        self._turn, self._number, self._expires = asyncio.Lock(), 0, math.inf

    async def version(self, api: str) -> int | None:
        """The newest version that both sides speak, if there is one."""
        if not self._streams:
            await self.call("ApiVersions")
        return self._version(api)

    async def call(self, api: str, newest: int = 2**15, /, **fields: Any) -> Message:
        async with self._turn:
            if time.monotonic() > self._expires:
                self.close()
            # A broker closes idle connections, and every request is safe to repeat.
            while True:
                is_last = not self._streams
                try:
                    if not self._streams:
                        await self._connect()
                    return await self._exchange(api, fields, newest)
                except (OSError, EOFError, codec.Malformed) as error:
                    self.close()
                    if is_last or isinstance(error, TimeoutError):
                        raise self._failure(self._cause(error)) from None
                except BaseException:
                    self.close()
                    raise

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams, self._expires = None, math.inf

    def _version(self, api: str) -> int | None:
        (low, high), ours = self._offered.get(codec.key_of(api), (0, -1)), _VERSIONS[api]
        return min(high, ours[1]) if max(low, ours[0]) <= min(high, ours[1]) else None

    async def _connect(self) -> None:
        secrets = self._secrets()
        context = await asyncio.to_thread(tls_context, secrets) if self._source.tls else None
        async with asyncio.timeout(MAX_SILENCE_SECONDS):
            self._streams = await asyncio.open_connection(*self._address, ssl=context, limit=MIB)
        offered = (await self._exchange("ApiVersions", {})).api_keys
        self._offered = {each.api_key: (each.min_version, each.max_version) for each in offered}
        if mechanism := self._source.mechanism:
            await self._log_in(mechanism, secrets[mirrors.USERNAME], secrets[mirrors.PASSWORD])

    async def _log_in(self, mechanism: Mechanism, username: str, password: str) -> None:
        from kafka.net.sasl.scram import ScramClient

        agreed = await self._exchange("SaslHandshake", {"mechanism": mechanism.value})
        if agreed.error_code:
            offered = ", ".join(agreed.mechanisms)[:200] or "no login on this port"
            raise self._failure(f"it does not offer {mechanism}, but {offered}")
        if mechanism is Mechanism.PLAIN:
            await self._authenticate(f"\0{username}\0{password}".encode())
            return
        name = username.replace("=", "=3D").replace(",", "=2C")
        client = ScramClient(name, password, mechanism.value)
        try:
            challenge = await self._authenticate(client.first_message())
            await asyncio.to_thread(client.process_server_first_message, challenge)
            client.process_server_final_message(await self._authenticate(client.final_message()))
        except (ValueError, KeyError):
            raise self._failure("it could not prove that it knows the password") from None

    async def _authenticate(self, message: bytes) -> bytes:
        answer = await self._exchange("SaslAuthenticate", {"auth_bytes": message})
        if answer.error_code == Code.SASL_AUTHENTICATION_FAILED:
            raise self._failure("it refused the login: the username or the password is wrong")
        if answer.error_code:
            raise self._failure(f"it refused the login with {code_name(answer.error_code)}")
        if answer.session_lifetime_ms > 0:
            self._expires = time.monotonic() + _SESSION_SHARE * answer.session_lifetime_ms / 1000
        return bytes(answer.auth_bytes)

    async def _exchange(self, api: str, fields: Mapping[str, Any], newest: int = 2**15) -> Message:
        assert self._streams
        if (version := 0 if api == "ApiVersions" else self._version(api)) is None:
            raise self._failure(f"it has no version of {api} that a mirror speaks: use Kafka 2.0+")
        version, self._number = min(version, newest), (self._number + 1) % 2**31
        body = b"".join([_CLIENT_ID, *codec.encode(f"{api}Request", version, fields)])
        head = _HEADER.size - 4 + len(body), codec.key_of(api), version, self._number
        self._streams[1].write(_HEADER.pack(*head, len(_CLIENT_ID)) + body)
        prefix = bytes(await self._read(4))
        if prefix.startswith(_TLS_RECORD):
            raise self._failure("it expects TLS: set tls: true")
        if not 4 <= (size := int.from_bytes(prefix)) <= MAX_RESPONSE_BYTES:
            raise codec.Malformed(f"a response claims {size} bytes")
        frame = await self._read(size)
        if int.from_bytes(frame[:4]) != self._number:
            raise codec.Malformed("a response belongs to no request")
        return codec.decode(f"{api}Response", version, frame, 4, _ELEMENTS)[0]

    async def _read(self, size: int) -> memoryview:
        """A large response may take any time, as long as it keeps coming."""
        assert self._streams
        reader, frame, at = self._streams[0], memoryview(bytearray(size)), 0
        while at < size:
            async with asyncio.timeout(MAX_SILENCE_SECONDS):
                part = await reader.read(size - at)
            if not part:
                raise EOFError
            frame[at : at + len(part)] = part
            at += len(part)
        return frame

    def _cause(self, error: Exception) -> str:
        match error:
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({error.verify_message})"
            case ssl.SSLError():
                return f"TLS failed ({error.reason}): check tls and the client's certificate"
            case TimeoutError():
                return f"it did not answer for {MAX_SILENCE_SECONDS} s"
            case EOFError() | ConnectionResetError() | BrokenPipeError():
                return "it closed the connection: it is stopping, or expects other tls or sasl"
            case OSError(errno=int(number)) if number > 0:
                return f"it cannot be reached ({os.strerror(number)})"
            case OSError():
                return f"it cannot be reached ({error.strerror or error})"
        return f"it does not answer as Kafka does ({error})"

    def _failure(self, cause: str) -> SourceError:
        return SourceError("the source's broker at {}:{} failed: {}".format(*self._address, cause))
