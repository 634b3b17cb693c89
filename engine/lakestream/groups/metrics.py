"""Reports groups to Prometheus and in the process's log."""

import logging

from prometheus_client import Counter, Gauge

from lakestream.api.overview import GroupState
from lakestream.groups.sql import groups
from lakestream.metadata.store import MetadataStore

logger = logging.getLogger(__name__)

MAX_LAG_SERIES = 200
LAG_INTERVAL = 15.0

REBALANCES = Counter("lakestream_group_rebalances_total", "Generations that groups have begun.")
CONVERSIONS = Counter(
    "lakestream_group_conversions_total", "Live groups that changed their protocol.", ["to"]
)
EXPELLED = Counter("lakestream_group_members_expelled_total", "Members removed by a timeout.")
GROUPS = Gauge("lakestream_groups", "Groups of the whole cluster, by state.", ["state"])
LAG = Gauge(
    "lakestream_group_lag_records",
    f"Offsets that a group has yet to commit, for the {MAX_LAG_SERIES} groups furthest behind. "
    "Every broker reports the whole cluster.",
    ["owner", "group"],
)


def record(name: str, change: groups.Change) -> None:
    if change.expelled:
        EXPELLED.inc(len(change.expelled))
        message = "Group %r expelled %d members that missed their session or rebalance timeout: %r"
        logger.info(message, name, len(change.expelled), change.expelled[:5])
    if change.converted_to:
        CONVERSIONS.labels(change.converted_to.value).inc()
        logger.info("Group %r now follows the %s protocol", name, change.converted_to.value)
    if change.rebalances > 0:
        REBALANCES.inc(change.rebalances)
        message = "Group %r is at generation %d; members: %d"
        logger.info(message, name, change.group.generation, len(change.group.members))


async def measure(store: MetadataStore) -> None:
    counts = await store.read(groups.count_by_state)
    furthest_behind = await store.read(groups.summaries, MAX_LAG_SERIES)
    for state in GroupState:
        if state is not GroupState.DEAD:
            GROUPS.labels(state.value).set(counts.get(state, 0))
    LAG.clear()
    for summary in furthest_behind:
        LAG.labels(summary.namespace, summary.name).set(summary.lag)
