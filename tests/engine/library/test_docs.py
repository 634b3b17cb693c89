"""The library guide's examples print what their comments say, and it names every call."""

import ast
import asyncio
import inspect
import re

import lakestream
from tests.support.manifests import ROOT

PAGE = (ROOT / "docs/guides/library.md").read_text()


def test_the_examples_run_and_print_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, *others = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    printed = []
    scope = {"print": lambda *values: printed.append(" ".join(map(str, values)))}
    exec(first, scope)

    async def rest():
        async with lakestream.open(
            metadata="sqlite:///lake.db", storage="file://objects"
        ) as opened:
            scope.update(catalog=opened, log=await opened.open_log("shop/orders"))
            for example in others:
                await eval(
                    compile(example, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope
                )

    asyncio.run(rest())
    assert printed == re.findall(r"print\(.*\)  # (.*)", PAGE)
    assert len(printed) > 10


def test_every_call_and_error_is_on_the_page():
    handles = (lakestream.StreamCatalog, lakestream.Log, lakestream.LogCursor)
    names = {name for handle in handles for name in vars(handle) if not name.startswith("_")}
    exported = {name: getattr(lakestream, name) for name in lakestream.__all__}
    names |= {n for n, v in exported.items() if inspect.isclass(v) and issubclass(v, Exception)}
    assert names - set(re.findall(r"\w+", PAGE)) == set()
