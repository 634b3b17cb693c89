"""A schema's contract: the `metadata` and `ruleSet` that the registry keeps and clients apply.

Each struct puts itself in one form as it is made, so that equal contracts have equal JSON.
"""

import re
from collections.abc import Iterator
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from lakestream.api.units import KIB
from lakestream.schemas.errors import InvalidSchema, shorten

MAX_CONTRACT_BYTES = 256 * KIB
_VERSION = "confluent:version"
_RULE_NAME = re.compile(r"[^\W\d][\w-]{0,63}")
_MIGRATION_MODES = "UPGRADE", "DOWNGRADE", "UPDOWN"
_RECORD_MODES = "WRITE", "READ", "WRITEREAD"

_Texts = dict[str, str | int | float | bool]  # As in Java, a number or boolean becomes its text.


class InvalidRules(InvalidSchema):
    """A rule set breaks one of Confluent's rules for it."""


class _Part(msgspec.Struct, rename="camel", omit_defaults=True):
    def encode(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()

    def is_empty(self) -> bool:
        return all(value is None for value in msgspec.structs.astuple(self))


class Metadata(_Part):
    """Tags by field path, free properties, and the names of the properties that are sensitive."""

    tags: dict[str, list[str]] | None = None
    properties: _Texts | None = None
    sensitive: list[str] | None = None

    def __post_init__(self) -> None:
        self.tags = {path: sorted(set(tags)) for path, tags in (self.tags or {}).items()} or None
        self.properties = _as_text(self.properties)
        self.sensitive = sorted(set(self.sensitive or ())) or None

    def under(self, other: "Metadata") -> "Metadata":
        return Metadata(
            (self.tags or {}) | (other.tags or {}),
            (self.properties or {}) | (other.properties or {}),
            (self.sensitive or []) + (other.sensitive or []),
        )


class Rule(_Part):
    """A condition or transform that a serializer applies."""

    name: str | None = None
    doc: str | None = None
    kind: Literal["TRANSFORM", "CONDITION"] | None = None
    mode: Literal["UPGRADE", "DOWNGRADE", "UPDOWN", "WRITE", "READ", "WRITEREAD"] | None = None
    type: str | None = None
    tags: list[str] | None = None
    params: _Texts | None = None
    expr: str | None = None
    on_success: str | None = None
    on_failure: str | None = None
    disabled: bool | None = None

    def __post_init__(self) -> None:
        self.kind, self.mode = self.kind or "TRANSFORM", self.mode or "WRITEREAD"
        self.tags = sorted(set(self.tags or ())) or None
        self.params, self.disabled = _as_text(self.params), bool(self.disabled)

    def problem(self, modes: tuple[str, ...]) -> str | None:
        if not _RULE_NAME.fullmatch(self.name or ""):
            return (
                "needs a name of up to 64 letters, digits, `_` and `-`, the first a letter or `_`"
            )
        if self.type is None:
            return "needs a type"
        if self.mode not in modes:
            return f"needs one of the modes {', '.join(modes)}"
        if self.mode != modes[-1] and "," in f"{self.on_success}{self.on_failure}":
            return f"may have two actions only in the mode {modes[-1]}"
        return None


class RuleSet(_Part):
    """The rules between versions, on a record's fields, and on its encoded bytes."""

    migration_rules: list[Rule] | None = None
    domain_rules: list[Rule] | None = None
    encoding_rules: list[Rule] | None = None
    enable_at: str | None = None

    def __post_init__(self) -> None:
        self.migration_rules = self.migration_rules or None
        self.domain_rules = self.domain_rules or None
        self.encoding_rules = self.encoding_rules or None

    def under(self, other: "RuleSet") -> "RuleSet":
        return RuleSet(
            _replaced(self.migration_rules, other.migration_rules),
            _replaced(self.domain_rules, other.domain_rules),
            _replaced(self.encoding_rules, other.encoding_rules),
            other.enable_at or self.enable_at,
        )

    def check(self) -> None:
        names = set()
        for rule, modes in self._with_modes():
            if problem := "is there twice" if rule.name in names else rule.problem(modes):
                raise InvalidRules(f"the rule {shorten(rule.name)} {problem}")
            names.add(rule.name)

    def has_type(self, type: str) -> bool:
        return any(rule.type == type for rule, _ in self._with_modes())

    def _with_modes(self) -> Iterator[tuple[Rule, tuple[str, ...]]]:
        for rule in self.migration_rules or ():
            yield rule, _MIGRATION_MODES
        for rule in (self.domain_rules or []) + (self.encoding_rules or []):
            yield rule, _RECORD_MODES


class Contract(_Part):
    """A part that is None is inherited at registration. An empty one stops that."""

    metadata: Metadata | None = None
    rule_set: RuleSet | None = None

    def check(self) -> None:
        if len(self.encode().encode()) > MAX_CONTRACT_BYTES:
            raise InvalidSchema(f"its metadata and rules are over {MAX_CONTRACT_BYTES} bytes")
        if self.rule_set:
            self.rule_set.check()

    def under(self, other: "Contract") -> "Contract":
        """Merges the two. Where both have a tag, a property or a rule's name, `other` wins."""
        metadata, rules = other.metadata or self.metadata, other.rule_set or self.rule_set
        if self.metadata and other.metadata:
            metadata = self.metadata.under(other.metadata)
        if self.rule_set and other.rule_set:
            rules = self.rule_set.under(other.rule_set)
        return Contract(metadata, rules)

    def following(self, previous: "Contract") -> "Contract":
        return Contract(self.metadata or previous.metadata, self.rule_set or previous.rule_set)

    def without_empty_parts(self) -> "Contract":
        return Contract(
            None if not self.metadata or self.metadata.is_empty() else self.metadata,
            None if not self.rule_set or self.rule_set.is_empty() else self.rule_set,
        )

    @property
    def properties(self) -> _Texts:
        return (self.metadata and self.metadata.properties) or {}

    @property
    def number(self) -> str | None:
        """The property in which Confluent's registry repeats the number of the version."""
        return str(self.properties[_VERSION]) if _VERSION in self.properties else None

    def numbered(self, number: int | None) -> Self:
        if number is None and self.number is None:
            return self
        properties = {key: value for key, value in self.properties.items() if key != _VERSION}
        if number is not None:
            properties[_VERSION] = str(number)
        given = self.metadata or Metadata()
        return replace(self, metadata=Metadata(given.tags, properties, given.sensitive))

    def finds(self, stored: "Contract", version: int) -> bool:
        """Whether a request with this contract means that version, if the schemas are the same."""
        if self.number not in (None, stored.number or str(version)):
            return False
        asked, stored = self.numbered(None), stored.numbered(None)
        return asked.without_empty_parts() == stored.without_empty_parts()


def _as_text(values: _Texts | None) -> _Texts | None:
    return {
        key: value if isinstance(value, str) else str(value).lower()
        for key, value in (values or {}).items()
    } or None


def _replaced(old: list[Rule] | None, new: list[Rule] | None) -> list[Rule]:
    names = {rule.name for rule in new or ()}
    return [rule for rule in old or () if rule.name not in names] + (new or [])
