"""The values of a schema registry, in Confluent's words: subjects, versions and references."""

from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

import msgspec

from lakestream.registry.config import UNSET, Config
from lakestream.registry.contracts import Contract

CLUSTER_WIDE = ""  # In place of a namespace, for the default config that all namespaces share.


class Reference(msgspec.Struct, frozen=True):
    """An import: the name that a schema uses for a version of another subject."""

    name: str
    subject: str
    version: int


@dataclass(frozen=True)
class SchemaSource:
    """A schema's text as it was registered, with its references not yet resolved."""

    format: str
    text: str
    references: tuple[Reference, ...] = ()


class SchemaBody(msgspec.Struct, rename="camel"):
    """A schema as Confluent's API sends it."""

    schema: str
    schema_type: str | None = None
    references: list[Reference] | None = None

    def source(self) -> SchemaSource:
        return SchemaSource(self.schema_type or "AVRO", self.schema, tuple(self.references or ()))


class StoredSchema(NamedTuple):
    """All that an id of the built-in registry stands for."""

    source: SchemaSource
    contract: Contract
    guid: UUID


class Forms(NamedTuple):
    """The hashes by which a schema is found in any spelling."""

    own: str
    printed: str  # The `own` form of the text that a Java client makes of it.


class NewSchema(NamedTuple):
    """A schema that has passed its checks."""

    source: SchemaSource
    contract: Contract
    fingerprint: str
    forms: tuple[Forms, Forms]  # Without and with normalization.
    normalize: bool
    referred_ids: list[int]  # What its references stood for when it was checked.


class Version(NamedTuple):
    """One version of a `Subject`. `deleted` means soft-deleted."""

    number: int
    schema_id: int
    deleted: bool
    fingerprint: str


@dataclass(frozen=True)
class Subject:
    """A subject and all its versions, as they were when it was read."""

    name: str
    # None if it was created before its topic and without a login. The topic's then counts.
    namespace: str | None
    config: Config = UNSET
    versions: tuple[Version, ...] = ()  # Oldest first.

    def visible(self, deleted: bool = False) -> list[Version]:
        return [version for version in self.versions if deleted or not version.deleted]

    @property
    def next_number(self) -> int:
        return self.versions[-1].number + 1 if self.versions else 1


class SubjectVersion(NamedTuple):
    """A row of a listing: one version, with its subject's name and namespace."""

    subject: str
    namespace: str | None
    version: int
    schema_id: int
    deleted: bool


class Stale(Exception):
    """The subject, or a version that is referred to, changed after it was read."""


class StillReferenced(Exception):
    """Another schema refers to a version that was to be deleted."""
