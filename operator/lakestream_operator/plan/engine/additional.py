"""Plans the additional tables of a stream, each of which stands or is refused by itself."""

from collections.abc import Mapping

from msgspec.structs import replace

from lakestream.api.policy import WAITING
from lakestream.api.streams import Stream
from lakestream.api.tables import MAX_ADDITIONAL, seen_by
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.engine.convert import declared_policy
from lakestream_operator.plan.engine.declared import seniority
from lakestream_operator.plan.engine.ownership import TableOwnership
from lakestream_operator.resources import Key, MaterializationPolicy

_TOO_MANY = f"a stream has at most {MAX_ADDITIONAL} additional tables"


def with_additional(
    stream: Stream, resources: Mapping[str, MaterializationPolicy], tables: TableOwnership
) -> tuple[Stream, dict[Key, Condition | None]]:
    """Returns the stream with these resources' policies, and the error of each, if it has one."""
    errors: dict[Key, Condition | None] = {}
    for resource in sorted(resources.values(), key=seniority):
        name, errors[resource.key] = resource.metadata.name, None
        if name not in stream.additional and len(stream.additional) >= MAX_ADDITIONAL:
            errors[resource.key] = Condition.at(
                Reason.INVALID_SPEC, ("spec", "additional"), _TOO_MANY
            )
            continue
        wanted = replace(
            stream, additional=stream.additional | {name: declared_policy(resource.spec)}
        )
        try:
            tables.check(seen_by(wanted, name), name)
            tables.claim(wanted, name)
        except SpecRejected as rejected:
            # The last good policy stays. Without one, retention waits for the table.
            wanted = replace(stream, additional={name: WAITING} | stream.additional)
            errors[resource.key] = rejected.condition
        stream = wanted
    return stream, errors
