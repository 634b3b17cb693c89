"""Says when two schemas are one: by fingerprint in one spelling, and by form in any.

A fingerprint covers the text, the references and the contract. It is unique among the stored
schemas, and a process of format 1 computes the same for a schema without a contract. A form leaves
the contract out, and several ids may share one, since format 1 gave each spelling its own.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from lakestream.registry.contracts import Contract
from lakestream.registry.values import Forms, Reference, SchemaSource
from lakestream.schemas import definitions
from lakestream.schemas.definitions import Definition

_COUNTS_ENTRIES = b"counts map entries"


@dataclass(frozen=True)
class Candidate:
    """A schema that may be registered or looked up: it parses, and its references exist."""

    source: SchemaSource
    definition: Definition
    referred_ids: list[int]
    normalize: bool
    contents: tuple[str, ...]  # The `definitions.fingerprint` of the text as sent, then as stored.
    # A Protobuf schema that tells whether its records' message indexes count map entries gets an
    # id of its own. Without that it is `plain`.
    settles_indexes: bool

    def fingerprints(self, contract: Contract, plain: bool = False) -> list[str]:
        ending = _COUNTS_ENTRIES if self.settles_indexes and not plain else b""
        if not contract.is_empty():
            ending += contract.encode().encode()
        format, references = self.source.format, self.source.references
        return [_digest(format, content, references, ending) for content in self.contents]


def form(
    references: Sequence[Reference],
    normalize: bool,
    definition: Definition,
    *,
    plain: bool = False,
    as_printed: bool = False,
) -> str:
    if as_printed and definition.format == "AVRO":
        references = ()
    if normalize:
        references = sorted(set(references), key=msgspec.structs.astuple)
    ending = _COUNTS_ENTRIES if definitions.settles_indexes(definition) and not plain else b""
    content = definitions.canonical(definition, normalize, as_printed)
    return _digest(definition.format, content, references, ending)


def both_forms(references: Sequence[Reference], definition: Definition) -> tuple[Forms, Forms]:
    """The forms without and with normalization, as they are stored."""
    if definition.format != "PROTOBUF" and not references:  # Then nothing tells the four apart.
        own = form(references, False, definition)
        return Forms(own, own), Forms(own, own)

    def forms(normalize: bool) -> Forms:
        own = form(references, normalize, definition)
        return Forms(own, form(references, normalize, definition, as_printed=True))

    return forms(False), forms(True)


def _digest(format: str, content: str, references: Sequence[Reference], ending: bytes) -> str:
    return hashlib.sha256(msgspec.json.encode([format, content, references]) + ending).hexdigest()
