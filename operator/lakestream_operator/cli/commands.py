"""The arguments and help of `demo`, `dev`, `validate`, `status`, `show` and `dead-letters`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakestream.api.errors import StoresNotPaired
from lakestream.api.owners import DEV, StoresOwner
from lakestream.cli import flags
from lakestream.cli.failure import Failure
from lakestream.cli.flags import LogFormats, flag
from lakestream.roles.settings import BrokerSettings, ProcessSettings
from lakestream_operator.dev.data_folder import DEFAULT_PATH, DataFolder

if TYPE_CHECKING:
    from lakestream_operator.cli.status import Target

MAX_SHOWN_ROWS = 1000


class Output(StrEnum):
    """The values of `--output`."""

    TEXT = "text"
    JSON = "json"


FILES = typer.Option(
    "--filename",
    "-f",
    metavar="PATH",
    help="A manifest, a folder of them at any depth, or - for standard input. May be repeated.",
)
# A shell expands `-f *.yaml` to one option followed by plain arguments.
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="PATH")]
ManifestNamespace = Annotated[
    str,
    typer.Option("--namespace", "-n", help="For the manifests that name none.", metavar="NAME"),
]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", help="The form of the result.")]
Metadata = Annotated[str | None, flags.METADATA]
Storage = Annotated[str | None, flags.STORAGE]
DataDir = Annotated[
    Path | None,
    flag("data-dir", f"The folder of a dev cluster. Default: {DEFAULT_PATH}", metavar="FOLDER"),
]
CatalogSecrets = Annotated[
    Path | None, flag("catalog-secrets", "With --metadata: as for the compactor.", metavar="FOLDER")
]
StreamName = Annotated[str, typer.Argument(help="A topic, or the name of its Stream.")]
TableName = Annotated[
    str,
    typer.Option(
        help="One of its additional tables, by its name or its policy's.",
        metavar="NAME",
        show_default=False,
    ),
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context.", metavar="NAME")]
ClusterName = Annotated[str | None, typer.Option(help="The LakestreamCluster.", metavar="NAME")]
ClusterNamespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The cluster's namespace.", metavar="NAME")
]


def demo() -> None:
    """Run the quickstart here, with no services.

    Applies its manifests, produces and consumes orders, and prints their table.

    \b
    Example:
      lakestream demo
    """
    from lakestream_operator.cli.demo import run_demo

    run_demo()


def dev(
    files: Annotated[list[Path] | None, FILES] = None,
    more: MoreFiles = None,
    namespace: ManifestNamespace = "default",
    data_dir: DataDir = None,
    metadata: Metadata = None,
    storage: Storage = None,
    host: flags.Host = ProcessSettings.host,
    kafka_port: flags.KafkaPort = BrokerSettings.kafka_port,
    external_port: flags.ExternalPort = None,
    http_port: flags.HttpPort = BrokerSettings.http_port,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    interval: Annotated[
        str | None, flag("interval", "Of the compactor and of GC.", metavar="DURATION")
    ] = None,
    grace_period: Annotated[
        str | None, flag("grace-period", "How long an unused object is kept.", metavar="DURATION")
    ] = None,
    trusted_cas: flags.TrustedCAs = None,
    log_format: flags.LogFormat = LogFormats.TEXT,
) -> None:
    """Run a whole cluster in one process.

    It takes the manifests that kubectl apply takes, and applies edits as they are saved. Without a
    LakestreamCluster among them, clusterRef is not checked and topics are created on first use.

    \b
    Examples:
      lakestream dev
      lakestream dev -f examples/quickstart --data-dir /tmp/lake --kafka-port 19092
    """
    from lakestream_operator.dev.cluster import DevCluster, serve
    from lakestream_operator.dev.file_watcher import FileWatcher
    from lakestream_operator.dev.settings import Overrides

    folder = DataFolder(data_dir or DEFAULT_PATH)
    stores = _both(metadata, storage) or (folder.metadata_url, folder.storage_url)
    overrides = Overrides(
        BrokerSettings(
            host=host, kafka_port=kafka_port, external_port=external_port, http_port=http_port
        ),
        None if interval is None else flags.interval_of(interval),
        None if grace_period is None else flags.grace_period_of(grace_period),
    )
    watcher = FileWatcher([*(files or ()), *(more or ())], namespace)
    with folder.held():
        # It names itself as the owner of stores that it is given, so that it is kept off a running
        # cluster's. There it would withdraw everything that its own files lack.
        predecessor = watcher.cluster.spec.take_over_from
        owner = StoresOwner(DEV, take_over_from=predecessor) if metadata else None
        settings = ProcessSettings(
            *stores, host, metrics_port, log_format, trusted_cas, owner=owner
        )
        try:
            serve(DevCluster(watcher, folder, overrides), settings)
        except StoresNotPaired as error:
            # URLs that were given may hold a password, and their owner knows them.
            where = ("URL", "URL") if metadata else stores
            command = "lakestream recover --metadata {} --storage {}".format(
                *map(shlex.quote, where)
            )
            raise Failure(str(error).replace("lakestream recover", command)) from None


def validate(
    files: Annotated[list[Path], FILES],
    more: MoreFiles = None,
    namespace: ManifestNamespace = "default",
    output: OutputFormat = Output.TEXT,
    sample: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Show the rows that these JSON records would give."),
    ] = None,
    stream: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Stream that --sample is for.")
    ] = None,
    table: TableName = "",
) -> None:
    """Check manifests offline.

    Applies the rules of the CRDs, finds missing references and conflicts, and shows the table that
    each stream resolves to. Exits with 1 on any problem.

    \b
    Examples:
      lakestream validate -f examples/quickstart
      lakestream validate -f orders.yaml --sample orders.jsonl
      kustomize build clusters/prod | lakestream validate -f - -o json
    """
    from lakestream_operator.manifests.validate import validate

    if (stream or table) and not sample:
        flag = "--stream" if stream else "--table"
        raise typer.BadParameter("it is used only with --sample", param_hint=flag)
    paths, as_json = [*files, *(more or ())], output is Output.JSON
    if not validate(
        paths, namespace, as_json=as_json, sample=sample, stream=stream, table_name=table
    ):
        raise typer.Exit(1)


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep looking.")] = False,
    output: OutputFormat = Output.TEXT,
    data_dir: DataDir = None,
    metadata: Metadata = None,
    storage: Storage = None,
    context: Context = None,
    namespace: ClusterNamespace = None,
    cluster: ClusterName = None,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Show brokers, groups and each stream's progress.

    For each stream: the offsets that are acknowledged, compacted and in its table. With no flags,
    it looks at the dev folder here if there is one, else at Kubernetes.

    \b
    Examples:
      lakestream status --watch
      lakestream status -n lakestream --cluster demo -o json
    """
    from lakestream.roles.trusted_cas import trusting
    from lakestream_operator.cli.status import print_status

    with trusting(trusted_cas):
        target = _target(data_dir, _both(metadata, storage), None, context, namespace, cluster)
        print_status(target, watch=watch, as_json=output is Output.JSON)


def show(
    stream: StreamName,
    table: TableName = "",
    rows: Annotated[
        int, typer.Option(min=1, max=MAX_SHOWN_ROWS, help="How many rows.", metavar="N")
    ] = 10,
    output: OutputFormat = Output.TEXT,
    data_dir: DataDir = None,
    metadata: Metadata = None,
    storage: Storage = None,
    catalog_secrets: CatalogSecrets = None,
    context: Context = None,
    namespace: ClusterNamespace = None,
    cluster: ClusterName = None,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Show the schema and the newest rows of a stream's table.

    With no flags, it looks at the dev folder here if there is one, else at Kubernetes.

    \b
    Examples:
      lakestream show orders
      lakestream show orders --table paid_orders
      lakestream show orders -n lakestream --rows 100 -o json
    """
    from lakestream.roles.trusted_cas import trusting
    from lakestream_operator.cli.status import print_table

    with trusting(trusted_cas):
        stores = _both(metadata, storage)
        target = _target(data_dir, stores, catalog_secrets, context, namespace, cluster)
        print_table(target, stream, table, rows, as_json=output is Output.JSON)


def list_dead_letters(
    stream: StreamName,
    table: TableName = "",
    output: OutputFormat = Output.TEXT,
    data_dir: DataDir = None,
    metadata: Metadata = None,
    storage: Storage = None,
    catalog_secrets: CatalogSecrets = None,
    context: Context = None,
    namespace: ClusterNamespace = None,
    cluster: ClusterName = None,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Count a stream's dead letters by reason.

    With no flags, it looks at the dev folder here if there is one, else at Kubernetes.

    \b
    Examples:
      lakestream dead-letters list orders
      lakestream dead-letters list orders -n lakestream -o json
    """
    from lakestream.roles.trusted_cas import trusting
    from lakestream_operator.cli.dead_letters import print_reasons

    with trusting(trusted_cas):
        stores = _both(metadata, storage)
        target = _target(data_dir, stores, catalog_secrets, context, namespace, cluster)
        print_reasons(target, stream, table, as_json=output is Output.JSON)


def redrive_dead_letters(
    stream: StreamName,
    table: TableName = "",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait for the result.")] = True,
    output: OutputFormat = Output.TEXT,
    data_dir: DataDir = None,
    metadata: Metadata = None,
    storage: Storage = None,
    context: Context = None,
    namespace: ClusterNamespace = None,
    cluster: ClusterName = None,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Try a stream's dead letters again, under its policy as it is now.

    Those that pass go to the table, exactly once, and leave the dead-letter table. None replaces a
    newer row or brings back a deleted one. A compactor does the work, and goes on if this command
    is interrupted.

    \b
    Examples:
      lakestream dead-letters redrive orders
      lakestream dead-letters redrive orders -n lakestream --yes -o json
    """
    from lakestream.roles.trusted_cas import trusting
    from lakestream_operator.cli.dead_letters import redrive

    with trusting(trusted_cas):
        target = _target(data_dir, _both(metadata, storage), None, context, namespace, cluster)
        redrive(target, stream, table, confirmed=yes, wait=wait, as_json=output is Output.JSON)


def _both(metadata: str | None, storage: str | None) -> tuple[str, str] | None:
    if bool(metadata) != bool(storage):
        raise Failure("--metadata and --storage go together: give both, or neither")
    return (metadata, storage) if metadata and storage else None


def _target(
    data_dir: Path | None,
    stores: tuple[str, str] | None,
    catalog_secrets: Path | None,
    *on_kubernetes: str | None,
) -> "Target":
    from lakestream_operator.cli.status import Stores

    folder = DataFolder(data_dir or DEFAULT_PATH)
    if any(on_kubernetes) and data_dir:
        raise Failure("--data-dir cannot be combined with --context, --namespace or --cluster")
    if any(on_kubernetes) or not (stores or data_dir or folder.database.exists()):
        from lakestream_operator.cli.remote import RemoteCluster

        return RemoteCluster(*on_kubernetes)
    if not stores and not folder.database.exists():
        raise Failure(f"{folder.path} holds no cluster; lakestream dev creates one")
    urls = stores or (folder.metadata_url, folder.storage_url)
    return Stores(*urls, catalog_secrets or folder.catalog_secrets)
