"""Plans the Secrets that the operator writes. A value is generated once, and then kept."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.workloads import certificates, naming
from lakestream_operator.plan.workloads.naming import Observed, owned, part, values_of
from lakestream_operator.resources import Key, LakestreamCluster, StreamUser

_PASSWORD_FIELD = "spec.passwordSecretRef"
_JAAS = b"org.apache.kafka.common.security.scram.ScramLoginModule"
_TLS_FIELD = "spec.security.tls.secretName"


@dataclass(frozen=True, slots=True)
class TlsConfig:
    """What a client needs in order to verify the brokers' certificate."""

    authority: bytes  # Empty for a certificate that the system's authorities vouch for.
    chain: bytes
    names_the_service: bool  # The certificate is valid for the bootstrap Service's name.


@dataclass(frozen=True, slots=True)
class AdminLogin:
    """What the operator needs in order to call a cluster's admin API."""

    token: str = field(repr=False)
    tls: TlsConfig | None


def admin_login(cluster: LakestreamCluster, observed: Observed, now: datetime) -> AdminLogin | None:
    try:
        token = values_of(owned(observed, part(cluster, "token"), cluster)).get("token")
        tls = tls_config(cluster, observed, now)
    except SpecRejected:
        return None
    return AdminLogin(token.decode(errors="replace").strip(), tls) if token else None


def token_secret(cluster: LakestreamCluster, observed: Observed) -> Body:
    key = part(cluster, "token")
    token = values_of(owned(observed, key, cluster)).get("token")
    return naming.secret(cluster, key, {"token": token or _generated()})


def tls_key(cluster: LakestreamCluster) -> Key | None:
    """The Secret that the brokers serve their certificate from."""
    if (tls := cluster.spec.security.tls) is None:
        return None
    issued = part(cluster, "certificate")
    return issued._replace(name=tls.secret_name) if tls.secret_name else issued


def tls_secrets(cluster: LakestreamCluster, observed: Observed, now: datetime) -> list[Body]:
    """The Secrets of the authority and the certificate, if the operator issues them."""
    if (tls := cluster.spec.security.tls) is None or tls.secret_name:
        return []
    ca_key, key = part(cluster, "authority"), part(cluster, "certificate")
    ca_files, files = (values_of(owned(observed, each, cluster)) for each in (ca_key, key))
    signer = certificates.authority(ca_files, cluster.metadata.name, now)
    issued = certificates.server_certificate(files, signer, _hosts(cluster), now)
    return [naming.secret(cluster, ca_key, signer), naming.secret(cluster, key, issued)]


def tls_config(cluster: LakestreamCluster, observed: Observed, now: datetime) -> TlsConfig | None:
    """Reads the brokers' certificate, and raises if it is unusable. None means that TLS is off."""
    if (key := tls_key(cluster)) is None:
        return None
    naming.required_values(observed, key, _TLS_FIELD, "tls.crt", "tls.key")
    files = values_of(observed[key])
    try:
        certificate = certificates.load_pair(files)
        if certificate.not_valid_after_utc < now:
            raise ValueError(f"tls.crt expired on {certificate.not_valid_after_utc:%Y-%m-%d}")
        return TlsConfig(
            certificates.normalised(files, "ca.crt") if files.get("ca.crt") else b"",
            certificates.normalised(files, "tls.crt"),
            certificates.covers(certificate, naming.host_of(part(cluster, "bootstrap"))),
        )
    except ValueError as error:
        message = f"{_TLS_FIELD}: in {key}, {error}"
        raise SpecRejected(Condition(Reason.INVALID_CERTIFICATE, message)) from None


def catalog_secret(
    cluster: LakestreamCluster, catalogs: Mapping[str, Mapping[str, str] | None], observed: Observed
) -> Body:
    """The compactors' Secret, with a file for each catalog. None keeps that catalog's file."""
    key = part(cluster, "catalogs")
    files = json_files(catalogs, values_of(owned(observed, key, cluster)))
    return naming.secret(cluster, key, files, "compactor")


def json_files(
    wanted: Mapping[str, Mapping[str, str] | None], current: Mapping[str, bytes]
) -> dict[str, bytes]:
    """A file `<name>.json` for each set of secret values. None keeps the current file."""
    files = {}
    for name, values in wanted.items():
        file = f"{name}.json"
        if values is not None:
            files[file] = json.dumps(dict(values), sort_keys=True).encode()
        elif file in current:
            files[file] = current[file]
    return files


def user_secret_key(user: StreamUser) -> Key:
    return Key("Secret", user.metadata.namespace, user.secret_name)


def user_secret(
    user: StreamUser, cluster: LakestreamCluster, observed: Observed, tls: TlsConfig | None
) -> Body:
    """The Secret that holds everything an application needs to log in as the user."""
    key = user_secret_key(user)
    current = values_of(owned(observed, key, user))
    if ref := user.spec.password_secret_ref:
        source = key._replace(name=ref.name)
        stored = naming.required_values(observed, source, _PASSWORD_FIELD, ref.key)[ref.key]
    else:
        stored = current.get("password") or _generated()
    password = stored.rstrip(b"\r\n")
    quoted = password.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
    login = b'%s required username="%s" password="%s";' % (_JAAS, user.username.encode(), quoted)
    values = {
        "username": user.username.encode(),
        "password": password,
        "bootstrap.servers": naming.bootstrap_servers(cluster).encode(),
        "sasl.jaas.config": login,
    }
    # While the cluster's certificate cannot be read, its pods still serve the earlier one.
    authority = tls.authority if tls else cluster.spec.security.tls and current.get("ca.crt")
    if authority:
        values["ca.crt"] = authority
    return naming.secret(user, key, values, "user")


def _hosts(cluster: LakestreamCluster) -> list[str]:
    hosts = []
    for service in (part(cluster, "bootstrap"), part(cluster, "external")):
        hosts += [service.name, f"{service.name}.{service.namespace}", naming.host_of(service)]
    hosts.append(f"*.{naming.host_of(part(cluster, 'peers'))}")
    hosts += [f"{host}.cluster.local" for host in hosts if host.endswith(".svc")]
    # Loopback is what a client dials through `kubectl port-forward`.
    hosts += ["localhost", "127.0.0.1", cluster.spec.external.advertised_address.rpartition(":")[0]]
    return list(dict.fromkeys(hosts))


def _generated() -> bytes:
    return secrets.token_hex(24).encode()
