"""The arguments and help of the commands for people."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


Files = Annotated[
    list[Path],
    typer.Option(
        "--filename",
        "-f",
        metavar="PATH",
        help="A manifest, or a folder of them at any depth. May be repeated.",
        show_default=False,
    ),
]
ManifestNamespace = Annotated[
    str, typer.Option("--namespace", "-n", help="The namespace of manifests that name none.")
]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", help="The form of the result.")]


def validate(
    files: Files, namespace: ManifestNamespace = "default", output: OutputFormat = Output.TEXT
) -> None:
    """Check manifests offline, and show the table that each stream resolves to.

    Applies the rules of the CRDs, and finds missing references and conflicts. Exits with 1 on any
    problem.

    \b
    Examples:
      lakestream validate -f examples/quickstart
      kustomize build clusters/prod | lakestream validate -f - -o json
    """
    from lakestream_operator.cli.validate import validate

    if not validate(files, namespace, as_json=output is Output.JSON):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    for command in (validate,):
        app.command()(command)
