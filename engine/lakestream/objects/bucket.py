"""Objects in S3, Google Cloud Storage or Azure Blob Storage."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from lakestream.api.errors import InvalidArgument, MissingObject, StoreUnavailable
from lakestream.api.units import MIB
from lakestream.api.values import Bytes
from lakestream.objects import aws
from lakestream.objects.calls import measured
from lakestream.objects.store import Listed, checked_key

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
_PART_SIZE = 8 * MIB


class BucketStore:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._store = _connect(self.url)
        except (BaseError, ValueError) as error:
            raise InvalidArgument(f"cannot use {url}: {_cause(error)}") from None

    async def put(self, key: str, data: Bytes) -> None:
        with self._call("put", key):
            await obstore.put_async(self._store, key, data, use_multipart=False)

    async def put_file(self, key: str, file: IO[bytes]) -> None:
        file.seek(0)
        with self._call("put", key):
            await obstore.put_async(
                self._store, key, file, chunk_size=_PART_SIZE, max_concurrency=3
            )

    async def get(self, key: str) -> memoryview:
        with self._call("get", key):
            reply = await obstore.get_async(self._store, key)
            return memoryview(await reply.bytes_async())

    async def get_range(self, key: str, position: int, length: int) -> memoryview:
        try:
            with self._call("get", key):
                return memoryview(
                    await obstore.get_range_async(self._store, key, start=position, length=length)
                )
        except StoreUnavailable as error:
            if "InvalidRange" in str(error):
                return memoryview(b"")
            raise

    async def size(self, key: str) -> int:
        with self._call("head", key):
            return (await obstore.head_async(self._store, key))["size"]

    async def list(self, folder: str) -> AsyncIterator[Sequence[Listed]]:
        pages = obstore.list(self._store, folder, chunk_size=1000)
        while True:
            with self._call("list", folder):
                page = await anext(pages, None)
            if page is None:
                return
            yield [Listed(item["path"], item["size"]) for item in page]

    async def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            with self._call("delete", keys[0]):
                await obstore.delete_async(self._store, [checked_key(key) for key in keys])
        except MissingObject:
            # Unlike S3, the other two report a key that is gone, and the call stops there.
            if len(keys) > 1:
                for key in keys:
                    await self.delete([key])

    @contextlib.contextmanager
    def _call(self, call: str, key: str) -> Iterator[None]:
        checked_key(key)
        with measured(call):
            try:
                yield
            except (BaseError, OSError, ValueError) as error:
                missing = isinstance(error, FileNotFoundError) and call not in ("put", "list")
                if missing and not re.search("NoSuchBucket|ContainerNotFound", str(error)):
                    raise MissingObject(key) from None
                raise StoreUnavailable(f"cannot {call} {self.url}/{key}: {_cause(error)}") from None


def _connect(url: str) -> S3Store | GCSStore | AzureStore:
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
    # Hashing each body again costs a CPU second a GiB; the index holds a checksum for every read.
    config["unsigned_payload"] = True
    if not environment("AWS_ACCESS_KEY_ID"):
        common["credential_provider"] = _aws_credential_chain(config)
    parts = urlsplit(url)
    config = {name: value for name, value in config.items() if value}
    return S3Store(parts.netloc, prefix=parts.path.strip("/") or None, config=config, **common)


def _aws_credential_chain(config: dict[str, Any]) -> Any:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    if session.get_credentials() is None:
        raise ValueError("no AWS credentials: set AWS_ACCESS_KEY_ID, a profile or a pod identity")
    config["region"] = config["region"] or session.region_name
    # Well inside the ten minutes before expiry at which botocore renews temporary keys.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=8))
    return lambda: provider()


def _cause(error: Exception) -> str:
    """The service's own code and message, without the request that some of them echo."""
    text = str(error)
    if code := re.search(r"<Code>(.*?)</Code>(?:\s*<Message>(.*?)</Message>)?", text):
        return f"{code[1]}: {code[2]}" if code[2] else code[1]
    first = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text.split("\n", 1)[0])
    reasons = re.findall(r"Connection refused|dns error|InvalidCertificate\(\s*\w+", text)
    return " ".join([first[:300], *(f"({' '.join(r.split())})" for r in reasons[:1])])
