"""`lakestream import` turns another operator's manifests into Lakestream's."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml
from pydantic import ValidationError

from lakestream.cli.failure import Failure
from lakestream_operator.cli.commands import FILES, MoreFiles, Output, OutputFormat

importers = typer.Typer(
    help="""Turn another operator's manifests into Lakestream's.

    \b
    Example:
      lakestream import strimzi -f kafka/ --cluster lakestream/demo
    """,
    no_args_is_help=True,
    rich_markup_mode=None,
)


@importers.command()
def strimzi(
    files: Annotated[list[Path], FILES],
    more: MoreFiles = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            help="The LakestreamCluster to refer to. Default: the Kafka's name.",
            metavar="[NAMESPACE/]NAME",
        ),
    ] = None,
    kafka: Annotated[
        str | None, typer.Option(help="Take only this Kafka's resources.", metavar="NAME")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="For the manifests that name none.", metavar="NAME"),
    ] = None,
    output: OutputFormat = Output.TEXT,
) -> None:
    """Turn KafkaTopics and KafkaUsers into Streams and StreamUsers.

    Prints the manifests, and lists on standard error what it could not carry over. It changes
    nothing. Give it the Kafka resource too, for the brokers' defaults.

    \b
    Examples:
      lakestream import strimzi -f kafka/ --cluster lakestream/demo > imported.yaml
      kubectl get kafka,kafkatopic,kafkauser -o yaml | lakestream import strimzi -f -
    """
    from lakestream_operator.manifests.strimzi.convert import import_strimzi
    from lakestream_operator.manifests.validate import finding_as_json
    from lakestream_operator.resources.base import ClusterRef

    home, _, name = (cluster or "").rpartition("/")
    try:
        target = None if cluster is None else ClusterRef(name=name, namespace=home or None)
    except ValidationError:
        raise Failure("--cluster must be NAME or NAMESPACE/NAME, as in lakestream/demo") from None
    result = import_strimzi([*files, *(more or ())], namespace, target, kafka)
    if output is Output.JSON:
        report = {
            "resources": result.resources,
            "leftOut": list(map(finding_as_json, result.left_out)),
            "problems": list(map(finding_as_json, result.problems)),
        }
        print(json.dumps(report, indent=2))
    else:
        for body in result.resources:
            print("---", yaml.dump(body, Dumper=_Dumper, sort_keys=False), sep="\n", end="")
        for finding in (*result.left_out, *result.problems):
            print(finding, file=sys.stderr)
    if result.problems:
        raise typer.Exit(1)


class _Dumper(yaml.CSafeDumper):
    """Quotes each string that kubectl's YAML could take for a number or a boolean."""


# Such as 1e3, 0o17, 09 and y, which are plain strings to PyYAML.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"([-+]?[0-9._]+([eE][-+]?[0-9]+)?|0[oOxXbB][0-9a-fA-F_]+|[yYnN])$"),
    None,
)
