"""The README and the manual, as a reader follows them."""

import re
import shlex
import subprocess

import pytest
import typer
from typer.testing import CliRunner

from lakestream_operator.cli.main import app
from tests.support.manifests import ROOT
from tests.support.manual import PAGES, README, blocks, prose


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(README)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_readmes_manifest_gives_its_stream_a_table(tmp_path):
    (manifest,) = blocks(README, "yaml")
    (file := tmp_path / "readme.yaml").write_text(manifest)
    result = CliRunner().invoke(app, ["validate", "-f", str(file)])
    assert result.exit_code == 0, result.output
    assert re.search(r"lake\.\w+\.orders", result.output)


def test_every_make_target_that_a_page_names_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    code = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    named = {*re.findall(r"`make ([a-z][\w-]*)", text), *re.findall(r"^make ([\w-]+)", code, re.M)}
    rules = subprocess.run(["make", "-qp", "clean"], cwd=ROOT, capture_output=True, text=True)
    assert {"demo", "test"} <= named
    assert named - set(re.findall(r"^([\w-]+):", rules.stdout, re.M)) == set()


def test_every_example_in_a_page_or_in_help_has_flags_that_its_command_takes():
    commands = typer.main.get_command(app).commands
    texts = [block for page in PAGES for kind in ("sh", "console") for block in blocks(page, kind)]
    texts += [span for page in PAGES for span in re.findall(r"`([^`\n]*)`", prose(page))]
    texts += [command.help.partition("Example")[2] for command in commands.values()]
    examples = re.findall(r"(?:^ *|[$|] |bin/)lakestream ([a-z].*)", "\n".join(texts), re.M)
    for name, *arguments in (shlex.split(example, comments=True) for example in examples):
        command = commands[name]
        if arguments and arguments[0] in getattr(command, "commands", ()):
            command = command.commands[arguments[0]]
        known = {"--help", *(flag for option in command.params for flag in option.opts)}
        assert {word for word in arguments if re.match(r"--?\w", word)} <= known, (name, arguments)
    for name, command in commands.items():
        assert f"lakestream {name}" in command.help.partition("Example")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_source_or_test_path_that_a_page_names_exists(page):
    """A path is given from the repository's root, or from the root of one of its two packages."""
    roots = (ROOT, ROOT / "engine/lakestream", ROOT / "operator/lakestream_operator")
    paths = re.findall(r"`(tests/[\w./-]+|[\w/]+/\w+\.py)`", prose(page))
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
