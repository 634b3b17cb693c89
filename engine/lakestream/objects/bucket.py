"""Stores objects in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store

from lakestream.api.errors import InvalidArgument, MissingObject, StoreUnavailable
from lakestream.api.values import Bytes
from lakestream.objects import aws
from lakestream.objects.metrics import measured
from lakestream.objects.store import ObjectInfo, Versioned, checked_key
from lakestream.objects.uploads import NOT_IMPLEMENTED, Client, Uploader, version_of

logger = logging.getLogger(__name__)

# Short, since the engine's own loops try again and know their deadlines.
_RETRIES: Any = {
    "max_retries": 4,
    "retry_timeout": timedelta(seconds=5),
    "backoff": {
        "init_backoff": timedelta(milliseconds=50),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}
# The store's own 404, as against a gateway's. In a bulk delete, Azure sends it with no body.
_NO_SUCH_KEY = re.compile(r"<Code>(NoSuchKey|BlobNotFound)</Code>|Bulk delete .* \(code: 404\)")


class BucketStore:
    """An `ObjectStore` under a prefix of a bucket."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._conditional = True
        try:
            self._store = _connect(self.url)
        except (BaseError, ValueError) as error:
            raise InvalidArgument(f"cannot use {url}: {_cause(error)}") from None
        self._uploader = Uploader(self._store)

    async def put(self, key: str, data: Bytes) -> None:
        with self._call("put", key):
            await self._uploader.send(key, data)

    async def put_file(self, key: str, file: IO[bytes]) -> None:
        with self._call("put", key):
            await self._uploader.send(key, file)

    async def replace(self, key: str, data: bytes, seen: Versioned | None) -> bool:
        if self._conditional and (seen is None or seen.version):
            with self._call("put", key):
                try:
                    await self._uploader.send(key, data, seen.version if seen else "create")
                    return True
                except (AlreadyExistsError, PreconditionError) as error:
                    # Some stores match no ETag at all, not even the one that they gave.
                    if "status code: 412" not in str(error) or not await self._unchanged(key, seen):
                        return False
                except BaseError as error:
                    if not NOT_IMPLEMENTED.search(str(error)):
                        raise
        await self.put(key, data)
        if self._conditional:
            logger.warning("%s refuses conditional writes, so %s is overwritten", self.url, key)
        self._conditional = False
        return True

    async def get(self, key: str) -> memoryview:
        with self._call("get", key):
            reply = await obstore.get_async(self._store, key)
            return memoryview(await reply.bytes_async())

    async def get_versioned(self, key: str) -> Versioned:
        with self._call("get", key):
            reply = await obstore.get_async(self._store, key)
            version = version_of(reply.meta)
            return Versioned(memoryview(await reply.bytes_async()), version)

    async def get_range(self, key: str, position: int, length: int) -> memoryview:
        try:
            with self._call("get", key):
                got = await obstore.get_range_async(self._store, key, start=position, length=length)
                return memoryview(got)
        except StoreUnavailable as error:
            if "InvalidRange" in str(error):
                return memoryview(b"")
            raise

    async def size(self, key: str) -> int:
        with self._call("head", key):
            with contextlib.suppress(FileNotFoundError):
                return (await obstore.head_async(self._store, key))["size"]
            # The answer to a HEAD has no body that would say whose 404 it is.
            return (await obstore.get_async(self._store, key)).meta["size"]

    async def list(self, folder: str) -> AsyncIterator[Sequence[ObjectInfo]]:
        pages = obstore.list(self._store, folder, chunk_size=1000)
        while True:
            with self._call("list", folder):
                page = await anext(pages, None)
            if page is None:
                return
            yield [ObjectInfo(item["path"], item["size"]) for item in page]

    async def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            with self._call("delete", keys[0]):
                await obstore.delete_async(self._store, [checked_key(key) for key in keys])
        except MissingObject:
            # Unlike S3, Google and Azure report a key that is gone, and the call stops there.
            if len(keys) > 1:
                for key in keys:
                    await self.delete([key])

    async def _unchanged(self, key: str, seen: Versioned | None) -> bool:
        try:
            current = await self.get_versioned(key)
        except MissingObject:
            return False
        return seen is not None and current.version == seen.version

    @contextlib.contextmanager
    def _call(self, call: str, key: str) -> Iterator[None]:
        checked_key(key)
        with measured(call):
            try:
                yield
            except (BaseError, OSError, ValueError) as error:
                missing = isinstance(error, FileNotFoundError) and call not in ("put", "list")
                if missing and _NO_SUCH_KEY.search(str(error)):
                    raise MissingObject(key) from None
                raise StoreUnavailable(f"cannot {call} {self.url}/{key}: {_cause(error)}") from None


def _connect(url: str) -> Client:
    options: Any = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=5),
        "timeout": timedelta(seconds=30),
    }
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise ValueError(f"AWS_CA_BUNDLE names {bundle}: {error.strerror}") from None
    common: Any = {"client_options": options, "retry_config": _RETRIES}
    if url.startswith("gs:"):
        return GCSStore.from_url(url, **common)
    if url.startswith("az:"):
        return AzureStore.from_url(url, **common)
    aws.clean_variables()
    environment = os.environ.get
    config: Any = {"region": environment("AWS_REGION") or environment("AWS_DEFAULT_REGION")}
    config["endpoint"] = aws.s3_endpoint()
    # Signing each body's SHA-256 costs a CPU second a GiB, and this checksum next to nothing.
    config["unsigned_payload"] = True
    config["checksum_algorithm"] = environment("AWS_CHECKSUM_ALGORITHM") or "crc64nvme"
    if not environment("AWS_ACCESS_KEY_ID"):
        common["credential_provider"] = _aws_credential_chain(config)
    parts = urlsplit(url)
    config = {name: value for name, value in config.items() if value}
    return S3Store(parts.netloc, prefix=parts.path.strip("/") or None, config=config, **common)


def _aws_credential_chain(config: dict[str, Any]) -> Any:
    import boto3  # Large, and needed only where the environment holds no access key.
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    if session.get_credentials() is None:
        raise ValueError("no AWS credentials: set AWS_ACCESS_KEY_ID, a profile or a pod identity")
    config["region"] = config["region"] or session.region_name
    # Well inside the ten minutes before expiry at which botocore renews temporary keys.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=8))
    return lambda: provider()


def _cause(error: Exception) -> str:
    """Extracts the service's error code and message, without the request that some echo."""
    text = str(error)
    if code := re.search(r"<Code>(.*?)</Code>(?:\s*<Message>(.*?)</Message>)?", text):
        return f"{code[1]}: {code[2]}" if code[2] else code[1]
    if "status code: 404" in text:
        return "something other than the store, such as a gateway, answered 404 Not Found"
    first = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text.split("\n", 1)[0])
    reasons = re.findall(r"Connection refused|dns error|InvalidCertificate\(\s*\w+", text)
    return " ".join([first[:300], *(f"({' '.join(r.split())})" for r in reasons[:1])])
