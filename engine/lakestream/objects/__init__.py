"""Opens the object store that a URL names: a local folder, or an S3, Google or Azure bucket."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lakestream.api.errors import InvalidArgument
from lakestream.objects.folder import FolderStore
from lakestream.objects.store import ObjectStore, checked_key


def open_object_store(url: str) -> ObjectStore:
    if url.startswith("file://") and url != "file://":
        return FolderStore(folder_of(url))
    parts = urlsplit(url)
    if parts.scheme not in ("s3", "gs", "az") or not parts.netloc:
        raise InvalidArgument(
            "the storage URL must be file://FOLDER, or s3, gs or az://BUCKET/PATH"
        )
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidArgument("the storage URL takes a bucket and a path; keys go in variables")
    if not re.fullmatch(r"[\w.-]+", parts.netloc, re.ASCII):
        raise InvalidArgument("the storage URL's bucket may hold letters, digits, '.', '_' and '-'")
    if prefix := parts.path.strip("/"):
        checked_key(prefix)
    from lakestream.objects.bucket import BucketStore  # A folder's process needs no obstore.

    return BucketStore(url)


def folder_of(url: str) -> Path:
    return Path(unquote(url.removeprefix("file://"))).absolute()
