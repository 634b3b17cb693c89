"""Keeps a transform in force on a stream when the policy that gave it goes.

A stream has two places for one: its baseline's and its own. A kept transform stays in its place
until a policy is declared there again.
"""

from msgspec.structs import replace

from lakestream.api import transforms
from lakestream.api.policy import WAITING, MaterializationPolicy, RecordTransform
from lakestream.api.streams import KeptTransform, PolicyLevel, Stream

Declared = tuple[PolicyLevel, MaterializationPolicy | None]


def effective(stream: Stream, baseline: MaterializationPolicy | None) -> RecordTransform | None:
    """Returns what the stream's records go through: the baseline's transform, then its own."""
    kept = {each.level == PolicyLevel.STREAM: each.transform for each in stream.kept_transforms}
    own, base = (each.transform if each else None for each in (stream.policy, baseline))
    if base and (former := kept.get(False)):
        # A column is not masked twice because another baseline has taken over.
        names = {c.name for stage in transforms.stages_of(former) for c in stage.columns or ()}
        base = replace(base, columns=tuple(c for c in base.columns or () if c.name not in names))
    inherited = transforms.chained(kept.get(False), base)
    if inherited and not own and stream.policy and stream.policy.table:
        # The stream's own partitions see only what the baseline leaves.
        own = RecordTransform() if stream.policy.table.partition_by else None
    return transforms.chained(inherited, kept.get(True), own)


def note(policy: MaterializationPolicy) -> str:
    """What a table's status says while its effective policy has a kept transform."""
    if not any(stage.kept for stage in transforms.stages_of(policy.transform)):
        return ""
    return "the transform of a former policy still applies; declare the policy that you want"


def after_edit(
    old: Stream, stream: Stream, had: Declared, has: Declared
) -> tuple[KeptTransform, ...]:
    """`had` and `has` are the stream's baseline before and after the edit, with its level."""
    known = {each.level == PolicyLevel.STREAM: each for each in old.kept_transforms}
    own = (PolicyLevel.STREAM, old.policy), (PolicyLevel.STREAM, stream.policy)
    places = _in_place(known.get(False), had, has), _in_place(known.get(True), *own)
    return tuple(filter(None, places))


def _in_place(kept: KeptTransform | None, had: Declared, has: Declared) -> KeptTransform | None:
    (old_level, old), (level, new) = had, has
    if had == has:
        return kept

    def replaces(former: PolicyLevel) -> bool:
        if new is None or level < former:
            return False
        # The operator puts these in the place of a policy that it cannot apply.
        is_empty = level != PolicyLevel.STREAM and new == MaterializationPolicy()
        placeholder = is_empty or new == WAITING or new.enabled is False
        return new.transform is not None or (level == former and not placeholder)

    if kept and replaces(kept.level):
        kept = None
    if not old or not old.transform or not transforms.does_anything(old.transform):
        return kept
    if replaces(old_level):
        return kept
    both = transforms.chained(kept.transform if kept else None, replace(old.transform, kept=True))
    assert both is not None
    return KeptTransform(max(old_level, kept.level if kept else old_level), both)
