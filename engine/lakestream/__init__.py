"""Lakestream is diskless Kafka whose topics are also lakehouse tables. This is its library.

    async with lakestream.open(metadata=URL, storage=URL) as catalog:
        ...

The library's names load on first use, so that importing one part does not import them all.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lakestream.library import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from lakestream import api` asks here first, and must not load the library.
        if name == "__all__" or ((name == "open" or name[:1].isupper()) and name in __dir__()):
            return getattr(importlib.import_module("lakestream.library"), name)
        raise AttributeError(f"module 'lakestream' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
