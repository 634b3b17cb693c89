"""Turns a user's Kafka ACLs into access rules that allow no more than they did.

Rules cannot deny and know no hosts. So an operation is kept on a name or prefix only if the ACLs
allow all that it means there, from every host, and no ACL denies any part of it from any host.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, get_args

from lakestream_operator.manifests.strimzi.models import Acl, KafkaOperation, Note
from lakestream_operator.resources.user import MAX_RULES

_ACLS = ("spec", "authorization", "acls")
# For each type of resource and operation of a rule, the Kafka operations that it stands for.
_MEANS: dict[str, dict[str, set[str]]] = {
    "topic": {
        "Read": {"Read"},
        "Write": {"Write"},
        "Create": {"Create", "Describe"},
        "Delete": {"Delete"},
        "Alter": {"Alter", "AlterConfigs"},
        "Describe": {"Describe"},
    },
    "group": {
        "Read": {"Read"},
        "Delete": {"Delete"},
        "Alter": {"AlterConfigs", "Describe"},
        "Describe": {"Describe"},
    },
    "transactionalId": {"Write": {"Write"}, "Describe": {"Describe"}},
}
_IMPLY_DESCRIBE = {"Read", "Write", "Delete", "Alter"}  # In Kafka, and only where they allow.
_WITH_ANY_RULE = {"Describe", "DescribeConfigs"}
_NAMES = {
    "topic": r"[a-zA-Z0-9._-]{0,249}",
    "group": r"[^*]{0,254}",
    "transactionalId": r"[^*]{0,1023}",
}


class Pattern(NamedTuple):
    """A name, or every name with that prefix, among one type of resource."""

    type: str
    name: str
    is_prefix: bool

    @classmethod
    def of(cls, acl: Acl) -> "Pattern":
        resource = acl.resource
        name, is_prefix = resource.name or "", resource.pattern_type == "prefix"
        # Only a literal that is just * is a wildcard. Anywhere else, * is part of a name.
        if resource.type == "cluster" or (name == "*" and not is_prefix):
            return cls(resource.type, "", True)
        return cls(resource.type, name, is_prefix)

    @property
    def text(self) -> str:
        return self.name + "*" * self.is_prefix

    @property
    def fits_a_rule(self) -> bool:
        return self.type in _NAMES and bool(re.fullmatch(_NAMES[self.type], self.name))

    def covering(self) -> Iterator["Pattern"]:
        """This pattern, and each one that matches all of its names."""
        yield self
        yield from (Pattern(self.type, self.name[:n], True) for n in range(len(self.name) + 1))


class _Rights:
    """What a user's ACLs come to."""

    def __init__(self, acls: Sequence[Acl]) -> None:
        self.allowed: dict[Pattern, set[str]] = defaultdict(set)
        self._denied: dict[Pattern, set[str]] = defaultdict(set)
        self._denied_within: dict[Pattern, set[str]] = defaultdict(set)
        for acl in acls:
            pattern, operations = Pattern.of(acl), _operations(acl)
            if acl.type == "deny":
                self._denied[pattern] |= operations
                for wider in pattern.covering():
                    self._denied_within[wider] |= operations
            elif acl.host == "*":
                implied = {"Describe"} if operations & _IMPLY_DESCRIBE else set()
                self.allowed[pattern] |= operations | implied
        cluster = Pattern("cluster", "", True)
        if "Create" in self.allowed.get(cluster, set()) - self.denied(cluster):
            self.allowed[Pattern("topic", "", True)].add("Create")

    def denied(self, pattern: Pattern) -> set[str]:
        """The Kafka operations that are denied on any name that the pattern matches."""
        around = (self._denied.get(wider, ()) for wider in pattern.covering())
        return set().union(self._denied_within.get(pattern, ()), *around)

    def granted(self, pattern: Pattern) -> list[str]:
        """The operations that a rule for the pattern may have."""
        denied = self.denied(pattern)
        if denied & _WITH_ANY_RULE or not pattern.fits_a_rule:
            return []
        allowed = set().union(*(self.allowed.get(wider, ()) for wider in pattern.covering()))
        return [name for name, means in _MEANS[pattern.type].items() if means <= allowed - denied]


def access_rules(acls: Sequence[Acl], topics: Collection[str], note: Note) -> list[dict[str, Any]]:
    """The rules for the ACLs. A prefix with a denial inside is spelt out as the known `topics`."""
    rights = _Rights(acls)
    granted = {pattern: rights.granted(pattern) for pattern in list(rights.allowed)}
    if any(acl.type == "deny" and acl.resource.type == "topic" for acl in acls):
        named = (Pattern("topic", topic, False) for topic in topics)
        granted |= {pattern: rights.granted(pattern) for pattern in named}
    rules = []
    for pattern, operations in granted.items():
        wider = {o for p in pattern.covering() if p != pattern for o in granted.get(p, ())}
        own = [name for name in operations if name not in wider]
        if len(own) > 1 and "Describe" in own:
            own.remove("Describe")  # Any operation implies it.
        if own:
            rules.append({pattern.type: pattern.text, "operations": own})
    for index, acl in enumerate(acls):
        for field, message in _losses(acl, rights):
            note((*_ACLS, index, *field), message)
    if len(rules) > MAX_RULES:
        note(_ACLS, f"they come to {len(rules):,} rules, of which the first {MAX_RULES:,} are kept")
    return rules[:MAX_RULES]


def _operations(acl: Acl) -> set[str]:
    given: set[str] = {acl.operation} if acl.operation else set(acl.operations)
    return set(get_args(KafkaOperation)) - {"All"} if "All" in given else given


def _losses(acl: Acl, rights: _Rights) -> Iterator[tuple[tuple[str, ...], str]]:
    pattern, operations = Pattern.of(acl), _operations(acl)
    field = ("operation" if acl.operation else "operations",)
    if acl.type == "deny":
        yield ("type",), "rules cannot deny, so what this denies is left out of them, for any host"
    elif acl.host != "*":
        yield ("host",), "left out: a rule would allow it from every host"
    elif pattern.type == "cluster":
        if "Create" in operations and "Create" not in rights.granted(Pattern("topic", "", True)):
            yield field, "Create is kept only for the topics that the user may describe"
        if others := sorted(operations - {"Create", "IdempotentWrite"}):
            yield field, f"{', '.join(others)} left out: there are no rules for the cluster"
    elif not pattern.fits_a_rule:
        yield (
            ("resource", "name"),
            "left out: no rule has such a name; in Kafka, * within a name is no wildcard",
        )
    else:
        meanings, granted = _MEANS[pattern.type], rights.granted(pattern)
        kept = set().union(*(meanings[name] for name in granted), _WITH_ANY_RULE if granted else ())
        lost = operations.intersection(set().union(*meanings.values(), _WITH_ANY_RULE)) - kept
        denied = rights.denied(pattern)
        barred = lost if denied & _WITH_ANY_RULE else lost & denied
        if barred:
            rest = (
                ", except on the imported topics that it spares"
                if pattern.type == "topic" and pattern.is_prefix
                else ""
            )
            yield field, f"{', '.join(sorted(barred))} left out because of a deny rule{rest}"
        for name in sorted(lost - barred):
            means = next((m for m in meanings.values() if name in m), _WITH_ANY_RULE)
            yield field, f"{name} left out: it comes only with {', '.join(sorted(means - {name}))}"
