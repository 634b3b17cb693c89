"""The sinks use private names of a library in one module, which notices when one is gone."""

import ast
import re
import runpy
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from lakestream.tables.sinks.iceberg import pyiceberg_patches

PATCHES = Path(pyiceberg_patches.__file__)
HOOKS = [(m, hook) for m, hooks in pyiceberg_patches.HOOKS.items() for hook in hooks.split()]


def private(names):
    return {name for name in names if re.match("_[A-Za-z]", name)}


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def members(path):
    """The methods that a module's classes define, and the attributes that it reads or sets."""
    bodies = (node for class_ in nodes(path, ast.ClassDef) for node in class_.body)
    methods = {node.name for node in bodies if isinstance(node, ast.FunctionDef)}
    return private(methods | {node.attr for node in nodes(path, ast.Attribute)})


@pytest.mark.parametrize(("module", "hook"), HOOKS)
def test_the_import_fails_with_the_name_of_a_hook_that_is_gone(module, hook, monkeypatch):
    get_code = SourceFileLoader.get_code

    def next_release(loader, name):
        if name != module:
            return get_code(loader, name)
        spelled = hook.removeprefix("_TBufferedTransport")  # Python adds the class's name.
        source = re.sub(rf"\b{spelled}\b", "renamed", loader.get_source(name))
        return compile(source, name, "exec")

    monkeypatch.setattr(SourceFileLoader, "get_code", next_release)
    with pytest.raises(ImportError, match=f"^{module} no longer has {hook}, "):
        runpy.run_path(str(PATCHES))


def test_every_private_name_that_the_patches_use_is_checked():
    assert members(PATCHES) - {"_template"} == {hook for _, hook in HOOKS}


def test_no_other_module_of_a_sink_uses_a_private_name_of_a_library():
    sinks = PATCHES.parents[1]
    for path in set(sinks.glob("*/**/*.py")) - {PATCHES}:
        imported = [alias.name for alias in nodes(path, ast.alias)]
        imported += [node.module for node in nodes(path, ast.ImportFrom)]
        reached = [n.attr for n in nodes(path, ast.Attribute) if ast.unparse(n.value) != "self"]
        used = private([*".".join(imported).split("."), *reached])
        assert used <= {"_asdict"}, path  # That one is public in a named tuple.
