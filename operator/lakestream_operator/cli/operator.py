"""`lakestream operator` runs one replica of the controller."""

import re
from typing import Annotated

from lakestream.cli import flags
from lakestream.cli.failure import Failure
from lakestream.cli.flags import LogFormats, flag
from lakestream.roles.settings import ProcessSettings


def operator(
    image: Annotated[
        str | None, flag("image", "The image of clusters that name none.", metavar="IMAGE")
    ] = None,
    watch_namespaces: Annotated[
        str, flag("watch-namespaces", "Manage only these. Default: all.", metavar="A,B")
    ] = "",
    namespace: Annotated[
        str | None,
        flag("namespace", "Where its Lease is. Default: its pod's or context's.", metavar="NAME"),
    ] = None,
    kubeconfig: Annotated[
        str | None,
        flag("kubeconfig", "Default: KUBECONFIG, its pod, then ~/.kube/config.", metavar="FILE"),
    ] = None,
    context: Annotated[
        str | None, flag("context", "The kubeconfig's context to use.", metavar="NAME")
    ] = None,
    admin_address: Annotated[
        str | None,
        flag(
            "admin-address",
            "Reach a cluster's HTTP port here, not at its Service. {name} and {namespace} stand"
            " for the cluster's.",
            metavar="HOST:PORT",
        ),
    ] = None,
    host: flags.Host = ProcessSettings.host,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    log_format: flags.LogFormat = LogFormats.TEXT,
) -> None:
    """Run what the resources in Kubernetes declare.

    The chart runs this command. Outside Kubernetes, it needs a way to the brokers.

    \b
    Example:
      kubectl port-forward service/demo-kafka 8080 &
      lakestream operator --image lakestream:dev --admin-address 127.0.0.1:8080
    """
    import uvloop

    from lakestream.runtime.logging import configure_logging
    from lakestream_operator.controller.reconciler import Settings
    from lakestream_operator.controller.replica import Replica
    from lakestream_operator.kube.client import Credentials
    from lakestream_operator.plan.workloads.naming import Installation
    from lakestream_operator.resources import Key
    from lakestream_operator.resources.base import LABEL

    watched = sorted(set(watch_namespaces.replace(",", " ").split()))
    for name in watched:
        if not re.fullmatch(LABEL, name):
            raise Failure(f"--watch-namespaces: {name!r} is not a namespace's name")
    if admin_address and not re.fullmatch(r"[^\s/@]+:[0-9]+", admin_address):
        raise Failure(f"--admin-address is {admin_address!r}; it must be host:port")

    def address(cluster: Key) -> str:
        template = admin_address or ""
        return template.replace("{name}", cluster.name).replace("{namespace}", cluster.namespace)

    configure_logging(log_format)
    credentials = Credentials(kubeconfig, context)
    installation = Installation(image, namespace or credentials.namespace)
    settings = Settings(installation, watched, address if admin_address else None)
    uvloop.run(Replica(credentials, settings).serve(host, metrics_port))
