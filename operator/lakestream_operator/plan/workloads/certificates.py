"""Issues and renews a cluster's own certificate authority and its brokers' certificate.

Each is renewed when a third of its life is left. The authority keeps its key and its subject, so a
client that holds the earlier `ca.crt` goes on trusting the brokers until that copy expires.
"""

import ipaddress
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFE = timedelta(days=3650)
CERTIFICATE_LIFE = timedelta(days=90)
_CLOCK_SKEW = timedelta(minutes=10)
_UNUSABLE = (KeyError, TypeError, ValueError, InvalidSignature, UnsupportedAlgorithm)

Files = Mapping[str, bytes]


def authority(current: Files, name: str, now: datetime) -> dict[str, bytes]:
    """Returns `ca.crt` and `ca.key`: the current ones while they are usable and fresh."""
    try:
        key = _own_key(current["ca.key"])
    except _UNUSABLE:
        key = ec.generate_private_key(ec.SECP256R1())
    try:
        certificate = x509.load_pem_x509_certificate(current["ca.crt"])
        if certificate.public_key() == key.public_key() and _is_fresh(certificate, now):
            return {file: current[file] for file in ("ca.crt", "ca.key")}
    except _UNUSABLE:
        pass
    subject = _subject(f"{name} Lakestream CA")
    builder = _builder(subject, subject, key, now, AUTHORITY_LIFE, is_authority=True)
    return {"ca.crt": _pem(builder.sign(key, hashes.SHA256())), "ca.key": _key_pem(key)}


def server_certificate(
    current: Files, signer: Files, hosts: Sequence[str], now: datetime
) -> dict[str, bytes]:
    """Returns `tls.crt`, `tls.key` and `ca.crt`: the current ones while they fit and are fresh."""
    issuer = x509.load_pem_x509_certificate(signer["ca.crt"])
    names = x509.SubjectAlternativeName(map(_general_name, hosts))
    try:
        certificate = load_pair(current)
        certificate.verify_directly_issued_by(issuer)
        if _names_of(certificate) == names and _is_fresh(certificate, now):
            return {"ca.crt": signer["ca.crt"]} | {n: current[n] for n in ("tls.crt", "tls.key")}
    except _UNUSABLE:
        pass
    key, signing_key = ec.generate_private_key(ec.SECP256R1()), _own_key(signer["ca.key"])
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    certificate = (
        _builder(_subject("Lakestream broker"), issuer.subject, key, now, CERTIFICATE_LIFE)
        .add_extension(names, critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signing_key, hashes.SHA256())
    )
    return {"ca.crt": signer["ca.crt"], "tls.crt": _pem(certificate), "tls.key": _key_pem(key)}


def load_pair(files: Files) -> x509.Certificate:
    """The certificate in `tls.crt`. Raises ValueError unless `tls.key` is its key."""
    certificate = x509.load_pem_x509_certificate(normalised(files, "tls.crt"))
    try:
        key = serialization.load_pem_private_key(
            files["tls.key"], None, unsafe_skip_rsa_key_validation=True
        )
    except _UNUSABLE:
        raise ValueError("tls.key is not an unencrypted PEM key") from None
    if key.public_key() != certificate.public_key():
        raise ValueError("tls.key is not the key of tls.crt")
    return certificate


def normalised(files: Files, name: str) -> bytes:
    """Only the certificates of a PEM file. Raises ValueError when it has none."""
    try:
        return b"".join(map(_pem, x509.load_pem_x509_certificates(files[name])))
    except ValueError:
        raise ValueError(f"{name} is not a PEM certificate") from None


def covers(certificate: x509.Certificate, host: str) -> bool:
    names = _names_of(certificate).get_values_for_type(x509.DNSName)
    return host in names or f"*.{host.partition('.')[2]}" in names


def _names_of(certificate: x509.Certificate) -> x509.SubjectAlternativeName:
    try:
        return certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return x509.SubjectAlternativeName([])


def _is_fresh(certificate: x509.Certificate, now: datetime) -> bool:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return start <= now < end - (end - start) / 3


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    now: datetime,
    life: timedelta,
    *,
    is_authority: bool = False,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host if host.isascii() else host.encode("idna").decode())


def _own_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a key that the operator made")
    return key


def _pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
