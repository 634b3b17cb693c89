"""The config of a subject, or the default one of a namespace or the cluster."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec.structs import replace

from lakestream.registry.contracts import Contract, Metadata, RuleSet
from lakestream.schemas.errors import shorten
from lakestream.schemas.limits import MAX_SUBJECT_LENGTH


class CompatibilityLevel(StrEnum):
    """Which earlier versions a new one is checked against, and in which direction."""

    NONE = "NONE"
    BACKWARD = "BACKWARD"
    BACKWARD_TRANSITIVE = "BACKWARD_TRANSITIVE"
    FORWARD = "FORWARD"
    FORWARD_TRANSITIVE = "FORWARD_TRANSITIVE"
    FULL = "FULL"
    FULL_TRANSITIVE = "FULL_TRANSITIVE"


class InvalidConfig(Exception):
    """A config has an unknown setting or a wrong value."""


class Config(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """None stands for what is not set."""

    compatibility_level: CompatibilityLevel | None = None
    normalize: bool | None = None
    # A metadata property. Only versions that agree in it are checked against each other.
    compatibility_group: str | None = None
    default_metadata: Metadata | None = None
    override_metadata: Metadata | None = None
    default_rule_set: RuleSet | None = None
    override_rule_set: RuleSet | None = None

    @property
    def defaults(self) -> Contract:
        return Contract(self.default_metadata, self.default_rule_set)

    @property
    def overrides(self) -> Contract:
        return Contract(self.override_metadata, self.override_rule_set)

    def shapes_contracts(self) -> bool:
        return not self.defaults.under(self.overrides).without_empty_parts().is_empty()

    def inheriting(self, wider: "Config") -> "Config":
        """As in Confluent's, a config that sets anything hides the wider one's contracts."""
        if self == UNSET:
            return wider
        return replace(
            self,
            compatibility_level=self.compatibility_level or wider.compatibility_level,
            normalize=wider.normalize if self.normalize is None else self.normalize,
            compatibility_group=self.compatibility_group or wider.compatibility_group,
        )

    def changed(self, changes: dict[str, Any] | None) -> "Config":
        """Applies what `read_changes` gave, in which null unsets. None unsets everything."""
        if changes is None:
            return UNSET
        return msgspec.convert(msgspec.to_builtins(self) | changes, Config)


UNSET = Config()
BUILT_IN = Config(CompatibilityLevel.BACKWARD)
_SETTINGS = {field.encode_name for field in msgspec.structs.fields(Config)}


def read_changes(body: dict[str, Any]) -> dict[str, Any]:
    """Checks the body of a PUT. Raises `InvalidConfig`, or `InvalidSchema` for a contract."""
    for name, value in body.items():
        if value and name not in (*_SETTINGS, "compatibility"):
            raise InvalidConfig(f"This registry has no setting {shorten(name)}")
    changes = {name: value for name, value in body.items() if name in _SETTINGS}
    level = body.get("compatibility") or body.get("compatibilityLevel")
    changes.pop("compatibilityLevel", None)
    if level is not None or not changes:
        if level is None or str(level).upper() not in CompatibilityLevel.__members__:
            known = ", ".join(CompatibilityLevel)
            raise InvalidConfig(f"The compatibility level must be one of {known}")
        changes["compatibilityLevel"] = str(level).upper()
    try:
        given = UNSET.changed(changes)
    except msgspec.ValidationError as error:
        raise InvalidConfig(f"The config is not valid: {str(error)[:300]}") from None
    if len(given.compatibility_group or "") > MAX_SUBJECT_LENGTH:
        raise InvalidConfig(f"compatibilityGroup is longer than {MAX_SUBJECT_LENGTH} characters")
    given.defaults.check()
    given.overrides.check()
    return changes
