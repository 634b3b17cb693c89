"""Many independent changes to the catalog, in one transaction."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from lakestream.api.catalog import Draft
from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.kafka.codec import Reply
from lakestream.kafka.context import Context
from lakestream.kafka.errors import Code, Refusal, failure
from lakestream.kafka.handlers.targets import View

MAX_CHANGES = 10_000

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_SUCCESS = {"error_message": None}


async def edit_each(
    context: Context,
    items: Sequence[Item],
    keys: Sequence[Key],
    change: Callable[[Draft, View, Item], Reply],
    validate_only: bool = False,
) -> dict[Key, Reply]:
    """The reply fields of each item, by its key. Access is checked inside the transaction."""
    if len(items) > MAX_CHANGES:
        refusal = Refusal(Code.INVALID_REQUEST, f"a request makes at most {MAX_CHANGES} changes")
        return dict.fromkeys(keys, failure(refusal))
    access, catalog, mentions = context.access, context.engine.catalog, Counter(keys)
    outcomes: dict[Key, Reply] = {}

    def apply(draft: Draft) -> None:
        view = View(draft, access)
        for key, item in zip(keys, items, strict=True):
            try:
                if mentions[key] > 1:
                    raise Refusal(Code.INVALID_REQUEST, "the request names it more than once")
                outcomes[key] = {**_SUCCESS, **change(draft, view, item)}
            except LakestreamError as error:
                outcomes[key] = failure(error)

    try:
        if validate_only:
            await catalog.refresh()
            apply(Draft(catalog.current, max(catalog.current.by_log, default=0) + 1))
        else:
            await catalog.edit(apply)
    except StoreUnavailable as error:
        return dict.fromkeys(keys, failure(error))
    return outcomes
