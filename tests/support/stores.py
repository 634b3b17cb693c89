"""The pair of stores that an engine runs on."""

import contextlib
from dataclasses import dataclass, field

from tests.support.servers import Minio


@dataclass(frozen=True)
class Bucket:
    name: str
    server: Minio

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def endpoint(self):
        return self.server.endpoint

    @property
    def access_key(self):
        return self.server.access_key

    @property
    def secret_key(self):
        return self.server.secret_key

    @property
    def region(self):
        return self.server.region

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def list(self, prefix=""):
        """The keys of the bucket's objects."""
        pages = self.server.client().get_paginator("list_objects_v2")
        return [
            entry["Key"]
            for page in pages.paginate(Bucket=self.name, Prefix=prefix)
            for entry in page.get("Contents", ())
        ]


@dataclass(frozen=True)
class Stores:
    metadata: str
    storage: str
    environment: dict = field(default_factory=dict)

    @classmethod
    def embedded(cls, folder):
        (folder / "objects").mkdir(parents=True, exist_ok=True)
        return cls(f"sqlite:///{folder / 'metadata.db'}", f"file://{folder / 'objects'}")

    @contextlib.asynccontextmanager
    async def open(self, **options):
        """An engine on these stores that flushes at once; `options` go to EngineOptions."""
        from lakestream.storage.engine import open_engine
        from lakestream.storage.options import EngineOptions

        options = EngineOptions(**{"flush_interval": 0.01, "journal_patience": 0, **options})
        async with open_engine(
            metadata=self.metadata, storage=self.storage, options=options
        ) as engine:
            yield engine
