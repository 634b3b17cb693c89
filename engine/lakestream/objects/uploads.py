"""Makes sure that each upload to a bucket arrives undamaged.

S3 checks an upload against the checksum sent with it. obstore sends none to Google or Azure, and
some S3-compatible stores refuse or ignore it. There, the ETag or a download is compared instead.
"""

import asyncio
import contextlib
import hashlib
import io
import logging
import re
from functools import partial
from typing import IO, Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from lakestream.api.units import MIB
from lakestream.api.values import Bytes

logger = logging.getLogger(__name__)

Client = S3Store | GCSStore | AzureStore

NOT_IMPLEMENTED = re.compile(r"status code: 501|<Code>NotImplemented</Code>")
_NOT_UNDERSTOOD = re.compile(rf"{NOT_IMPLEMENTED.pattern}|<Code>Invalid(Argument|Request)</Code>")
_MISMATCH = re.compile(r"<Code>\w*(Checksum|Digest)")
_REFUSED = re.compile(r"status code: (400|403|501)")
_PROBE = "checksum-probe"
_WRONG_CHECKSUM = {"x-amz-checksum-crc64nvme": "AAAAAAAAAAE="}
_PART_SIZE = 8 * MIB


class Uploader:
    """Uploads objects, and learns on the way whether the store verifies checksums."""

    def __init__(self, client: Client) -> None:
        self._client = self._plain_client = self._probe_client = client
        self._sends_checksums = self._must_probe = isinstance(client, S3Store)
        if isinstance(client, S3Store):
            # Made now, since a client reads its keys from the environment when it is made.
            self._plain_client = _without_checksums(client, {})
            self._probe_client = _without_checksums(client, _WRONG_CHECKSUM)
        self._store_checks = False

    async def send(self, key: str, body: Bytes | IO[bytes], mode: Any = None) -> None:
        """Raises unless the object arrived whole. `mode` is obstore's condition for the put."""
        if self._must_probe:
            await self._probe()
        client, with_checksum = self._client, self._sends_checksums
        try:
            sent = await _put(client, key, body, mode)
        except BaseError as error:
            if not (with_checksum and _NOT_UNDERSTOOD.search(str(error))):
                raise
            client, with_checksum = self._plain_client, False
            sent = await _put(client, key, body, mode)
            self._client, self._sends_checksums, self._must_probe = client, False, False
        if (with_checksum and self._store_checks) or await _arrived_whole(client, key, body, sent):
            return
        if mode:
            # Readers would fail on the damage, so overwrite it, unless another writer already has.
            await _put(client, key, body, version_of(sent))
        raise OSError("the upload was damaged on its way")

    async def _probe(self) -> None:
        """Sends a wrong checksum. Until the store has noticed one, uploads are compared."""
        self._must_probe = False
        try:
            await obstore.put_async(self._probe_client, _PROBE, b"probe")
        except BaseException as error:
            self._store_checks = bool(_MISMATCH.search(str(error)))
            self._must_probe = not _REFUSED.search(str(error))
            if not isinstance(error, BaseError | OSError):
                raise
        else:
            logger.info("The object store ignores checksums, so each upload is compared instead")
            with contextlib.suppress(BaseError, OSError):
                await obstore.delete_async(self._client, _PROBE)


def version_of(meta: Any) -> dict[str, str]:
    return {name: meta[name] for name in ("e_tag", "version") if meta[name]}


def _without_checksums(client: S3Store, headers: dict[str, str]) -> S3Store:
    config: Any = {k: v for k, v in client.config.items() if k != "checksum_algorithm"}
    options: Any = {**(client.client_options or {}), "default_headers": headers}
    return S3Store(
        prefix=client.prefix,
        config=config,
        client_options=options,
        retry_config=client.retry_config,
        credential_provider=client.credential_provider,
    )


async def _put(client: Client, key: str, body: Bytes | IO[bytes], mode: Any) -> Any:
    if isinstance(body, Bytes):
        return await obstore.put_async(client, key, body, mode=mode, use_multipart=False)
    body.seek(0)
    return await obstore.put_async(client, key, body, chunk_size=_PART_SIZE, max_concurrency=3)


def _md5(body: Any) -> str:
    md5 = partial(hashlib.md5, usedforsecurity=False)
    if isinstance(body, Bytes):
        return md5(body).hexdigest()  # `file_digest` of a `BytesIO` would copy it whole.
    body.seek(0)
    return hashlib.file_digest(body, md5).hexdigest()


async def _arrived_whole(client: Client, key: str, body: Bytes | IO[bytes], sent: Any) -> bool:
    # The ETag of an upload in one part is its MD5, except on Azure and with custom encryption keys.
    e_tag = (sent["e_tag"] or "").strip('"')
    if len(e_tag) == 32 and e_tag == await asyncio.to_thread(_md5, body):
        return True
    reply = await obstore.get_async(client, key)
    file = io.BytesIO(body) if isinstance(body, Bytes) else body
    file.seek(0)
    async for part in reply.stream(MIB):
        if file.read(len(part)) != bytes(part):
            return False
    return not file.read(1)
