"""Plans the engine's mirrors from the StreamMirrors.

Removing a mirror lets its topics take writes. So it is removed only when its resource is gone, and
never for one that is suspended, invalid or without its Secret.
"""

from dataclasses import replace

from lakestream.api import admin, mirrors
from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream_operator.plan.conditions import Health, Reason, SpecRejected, refused
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.convert import Secrets, secret_value
from lakestream_operator.plan.engine.declared import Declared
from lakestream_operator.plan.engine.mirror_status import mirror_condition
from lakestream_operator.plan.workloads import certificates
from lakestream_operator.resources import Key, LakestreamCluster, Stream, StreamMirror
from lakestream_operator.resources.base import KeyRef, LocalRef
from lakestream_operator.resources.mirror import Endpoint
from lakestream_operator.resources.parsing import FieldPath

_SOURCE: FieldPath = ("spec", "source")
_STRIMZI_KEYS = {mirrors.CERTIFICATE: "user.crt", mirrors.PRIVATE_KEY: "user.key"}


def plan_mirrors(
    changeset: ChangeSet, declared: Declared[StreamMirror], secrets: Secrets
) -> dict[str, dict[str, str] | None]:
    """Plans the mirrors, and returns their secret values as `EnginePlan.mirror_secrets`."""
    home, report = changeset.cluster.metadata.namespace, changeset.report
    values: dict[str, dict[str, str] | None] = {
        name: None for namespace, name in (*declared.frozen, *declared.active) if namespace == home
    }
    for (namespace, name), resource in declared.active.items():
        current = report.catalog.mirrors.get(name) if namespace == home else None
        shown = mirror_condition(current, report.mirror_statuses.get(name)) if current else None
        try:
            wanted, hidden = _declared(resource, changeset.cluster, secrets)
            if current and current.topics != wanted.topics:
                _check_none_slips_out(wanted, report.catalog)
        except SpecRejected as rejected:
            condition = rejected.condition
        else:
            if shown and wanted == current:
                condition = shown
            else:
                condition = changeset.propose(admin.SetMirror(name, wanted))
            # A login for another source is not handed to a mirror that still reads the former one.
            if current is None or _addresses(current) == _addresses(wanted):
                values[name] = hidden
        details = shown.details if shown else None
        changeset.conditions[resource.key] = replace(condition, details=details)
    for name, gone in report.catalog.mirrors.items():
        if name in values:
            continue
        if (heir := _unready_heir(gone, changeset, declared)) is None:
            changeset.propose(admin.SetMirror(name, None))
            continue
        values[name] = None
        if waiting := changeset.conditions.get(heir):
            note = f"The deleted mirror {name} holds its topics until this one reaches the source"
            changeset.conditions[heir] = replace(waiting, message=f"{waiting.message}. {note}")
    return values


def note_mirrored_streams(changeset: ChangeSet) -> None:
    """Says on each Stream whose topic is being mirrored that it takes no writes yet."""
    catalog = changeset.report.catalog
    for stream in catalog.topics.values() if catalog.mirrors else ():
        if stream.owner and stream.origin and stream.is_mirroring:
            key = Key(Stream.kind, stream.namespace, stream.owner.name)
            if (condition := changeset.conditions.get(key)) and condition.details:
                mirror, message = stream.origin.mirror, condition.message
                if condition.health is Health.READY:
                    note = f"The topic takes no writes until StreamMirror {mirror} promotes it"
                    message = note if message == READY.message else f"{message}. {note}"
                details = {**condition.details, "mirror": mirror}
                changeset.conditions[key] = replace(condition, message=message, details=details)


def _copied_by(mirror: str, catalog: Catalog) -> list[str]:
    return [
        name
        for name, stream in catalog.topics.items()
        if stream.origin and stream.is_mirroring and stream.origin.mirror == mirror
    ]


def _unready_heir(
    gone: mirrors.Mirror, changeset: ChangeSet, declared: Declared[StreamMirror]
) -> Key | None:
    """The resource that is `gone` under another name, while it cannot take the topics over."""
    home, report = changeset.cluster.metadata.namespace, changeset.report
    topics = _copied_by(gone.name, report.catalog)
    for resource in (*declared.active.values(), *declared.frozen.values()):
        if isinstance(resource, StreamMirror) and resource.metadata.namespace == home:
            spec, status = resource.spec, report.mirror_statuses.get(resource.metadata.name)
            selection = mirrors.Selection(spec.topics.include, spec.topics.exclude)
            if (
                not (status and status.running and status.reachable)
                and spec.source.bootstrap_servers == gone.source.bootstrap_servers
                and (spec.target_namespace or home) == gone.namespace
                and any(map(selection.has, topics))
            ):
                return resource.key
    return None


def _check_none_slips_out(wanted: mirrors.Mirror, catalog: Catalog) -> None:
    """A topic that leaves its mirror takes writes unpromoted, so `exclude` must ask for that."""
    lost = sorted(
        name
        for name in _copied_by(wanted.name, catalog)
        if not (wanted.copies(name) or mirrors.matches(wanted.topics.exclude, name))
    )
    if lost:
        others = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
        message = (
            f"no longer matches {lost[0]}{others}, which would take writes without a promotion;"
            " to let a topic go, add it to exclude"
        )
        raise refused(Reason.INVALID_SPEC, ("spec", "topics", "include"), message)


def _addresses(mirror: mirrors.Mirror) -> tuple[str, str]:
    return mirror.source.bootstrap_servers, mirror.source.registry_url


def _declared(
    resource: StreamMirror, cluster: LakestreamCluster, secrets: Secrets
) -> tuple[mirrors.Mirror, dict[str, str]]:
    """The mirror, and the values that must stay out of the metadata store."""
    spec, namespace = resource.spec, resource.metadata.namespace
    if namespace != cluster.metadata.namespace:
        message = "a StreamMirror must be in its cluster's namespace; use targetNamespace"
        raise refused(Reason.INVALID_SPEC, ("metadata", "namespace"), message)
    if not cluster.allows(target := spec.target_namespace or namespace):
        message = f"{cluster.key} does not list {target} in allowedNamespaces"
        raise refused(Reason.NAMESPACE_NOT_ALLOWED, ("spec", "targetNamespace"), message)
    topics = mirrors.Selection(spec.topics.include, spec.topics.exclude)
    given, hidden = spec.source, _SecretReader(secrets, namespace).of(resource)
    source = mirrors.Source(
        given.bootstrap_servers,
        given.tls,
        mirrors.Mechanism(given.sasl.mechanism) if given.sasl else None,
        given.schema_registry.url if given.schema_registry else "",
        tuple(sorted(hidden)),
    )
    try:
        _ = source.addresses
    except InvalidArgument as error:
        message = str(error).removeprefix("bootstrapServers ")
        raise refused(Reason.INVALID_SPEC, (*_SOURCE, "bootstrapServers"), message) from None
    groups = mirrors.Selection(spec.groups.include, spec.groups.exclude)
    mirror = mirrors.Mirror(resource.metadata.name, source, target, topics, groups, spec.promote)
    for index, topic in enumerate(spec.promote):
        if "*" not in topic and not mirror.copies(topic):
            message = f"spec.topics does not match {topic}"
            raise refused(Reason.INVALID_SPEC, ("spec", "promote", index), message)
    return mirror, hidden


class _SecretReader:
    """Gathers a mirror's secret values under the keys by which the engine knows them."""

    def __init__(self, secrets: Secrets, namespace: str) -> None:
        self._secrets, self._namespace = secrets, namespace

    def of(self, resource: StreamMirror) -> dict[str, str]:
        source = resource.spec.source
        values = self._certificates(source, _SOURCE)
        if sasl := source.sasl:
            values |= self._login(sasl.credentials_secret_ref, sasl.username, (*_SOURCE, "sasl"))
        if registry := source.schema_registry:
            path = (*_SOURCE, "schemaRegistry")
            own = self._certificates(registry, path)
            if registry.credentials_secret_ref:
                own |= self._login(registry.credentials_secret_ref, None, path)
            values |= {mirrors.REGISTRY + key: value for key, value in own.items()}
        return values

    def _login(self, ref: LocalRef, username: str | None, path: FieldPath) -> dict[str, str]:
        path = (*path, "credentialsSecretRef")
        return {
            mirrors.USERNAME: username or self._value(ref.name, "username", path),
            mirrors.PASSWORD: self._value(ref.name, "password", path),
        }

    def _certificates(self, end: Endpoint, parent: FieldPath) -> dict[str, str]:
        values, known = {}, self._secrets is not None
        try:
            if ca := end.ca_secret_ref:
                path = (*parent, "caSecretRef")
                values[mirrors.CA] = text = self._value(ca.name, ca.key, path)
                if known:
                    certificates.normalised({ca.key: text.encode()}, ca.key)
            if ref := end.client_certificate_secret_ref:
                path = (*parent, "clientCertificateSecretRef")
                has = (self._secrets or {}).get((self._namespace, ref.name), {})
                for key, other in _STRIMZI_KEYS.items():
                    values[key] = self._value(
                        ref.name, other if other in has and key not in has else key, path
                    )
                if known:
                    certificates.load_pair({key: text.encode() for key, text in values.items()})
        except ValueError as error:
            raise refused(Reason.INVALID_CERTIFICATE, path, str(error)) from None
        return values

    def _value(self, name: str, key: str, path: FieldPath) -> str:
        ref = KeyRef.model_construct(name=name, key=key)
        if not (value := secret_value(self._secrets, self._namespace, ref, path)):
            raise refused(Reason.INVALID_SECRET, path, f"key {key} of Secret {name} is empty")
        return value
