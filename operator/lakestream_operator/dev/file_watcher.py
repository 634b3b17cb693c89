"""Follows the manifests of `lakestream dev` as they are edited.

A file that stops being valid keeps what it declared, so a slip in an editor withdraws nothing.
"""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from lakestream.cli.failure import Failure
from lakestream_operator.manifests.documents import STDIN
from lakestream_operator.manifests.load import Manifests, manifest_files, read_manifests
from lakestream_operator.manifests.validate import findings_of
from lakestream_operator.plan.conditions import invalid
from lakestream_operator.plan.dry_run import open_cluster
from lakestream_operator.resources import Invalid, LakestreamCluster, Parsed, StreamMirror

logger = logging.getLogger(__name__)


class FileWatcher:
    """Holds the current manifests. It refuses to start on what `kubectl apply` would refuse."""

    def __init__(self, paths: list[Path], namespace: str) -> None:
        self._paths, self._namespace = paths, namespace
        self._read = self._seen = self._stamps()
        self.manifests = read_manifests(paths, namespace)
        resources = self.manifests.resources
        refused = {key: invalid(r) for key, r in resources.items() if isinstance(r, Invalid)}
        if findings := [*self.manifests.findings, *findings_of(self.manifests, refused)]:
            print(*findings, sep="\n", file=sys.stderr)
            raise Failure("the manifests have problems; nothing was started")
        self._declared = _only_cluster(self.manifests)

    @property
    def cluster(self) -> LakestreamCluster:
        return self._declared or open_cluster(self.manifests.resources.values(), self._namespace)

    def members(self) -> tuple[list[Parsed], list[Parsed]]:
        """The resources of this cluster, and those that name another."""
        ours: list[Parsed] = []
        foreign: list[Parsed] = []
        for key, resource in self.manifests.resources.items():
            if key.kind != LakestreamCluster.kind:
                is_ours = self._declared is None or self._declared.key == resource.cluster_key
                (ours if is_ours else foreign).append(resource)
        return [*ours, *self._astray_mirrors(ours)], foreign

    def _astray_mirrors(self, ours: list[Parsed]) -> Iterator[Invalid]:
        """A suspended stand-in for each mirror that is declared, but not for this cluster.

        Kubernetes would refuse such an edit. Taken for a removal, it would open topics to writes.
        """
        cluster, present = self.cluster.key, {resource.key for resource in ours}
        for key, resource in self.manifests.resources.items():
            at_home = key._replace(namespace=cluster.namespace)
            if key.kind == StreamMirror.kind and at_home not in present:
                yield Invalid(at_home, resource.metadata, cluster, suspended=True, problems=())

    def reload(self) -> bool:
        """Reads the files again if they changed, and returns whether it did.

        Saving a file takes several steps, so a change counts only once two calls in a row see it.
        """
        earlier, self._seen = self._seen, self._stamps()
        if STDIN in self._paths or self._seen == self._read or self._seen != earlier:
            return False
        self._read = self._seen
        old, new = self.manifests, read_manifests(self._paths, self._namespace)
        broken = {finding.file for finding in new.findings}
        # An invalid resource may be an old one whose name was mistyped.
        broken |= {
            new.sources[key].file
            for key, resource in new.resources.items()
            if isinstance(resource, Invalid)
        }
        for key, source in old.sources.items():
            if source.file in broken and key not in new.resources:
                new.resources[key], new.sources[key] = old.resources[key], source
        if broken:
            new.secrets = old.secrets | new.secrets
        for key, resource in new.resources.items():
            if isinstance(resource, Invalid) and key.kind == LakestreamCluster.kind:
                new.findings += findings_of(new, {key: invalid(resource)})
        for finding in new.findings:
            logger.warning("%s", finding)
        self._declared = _only_cluster(new) or self._declared
        self.manifests = new
        logger.info("Reloaded %d resources", len(new.resources))
        return True

    def _stamps(self) -> dict[Path, tuple[int, int, int]]:
        files = manifest_files(path for path in self._paths if path != STDIN)
        found = {file: file.stat() for file in files if file.exists()}
        return {file: (s.st_mtime_ns, s.st_size, s.st_ino) for file, s in found.items()}


def _only_cluster(manifests: Manifests) -> LakestreamCluster | None:
    clusters = [r for r in manifests.resources.values() if isinstance(r, LakestreamCluster)]
    if len(clusters) > 1:
        names = ", ".join(cluster.metadata.name for cluster in clusters)
        raise Failure(f"dev runs one LakestreamCluster, and the manifests have several: {names}")
    return next(iter(clusters), None)
