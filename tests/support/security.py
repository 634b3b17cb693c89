"""Certificates, users and logins for tests."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kafka.net.sasl.scram import ScramClient

from lakestream.api.users import Operation, Rule, User, Verifier

MECHANISM = "SCRAM-SHA-512"
EVERYTHING = tuple(
    Rule(tuple(Operation), **{kind: "*"}) for kind in ("topic", "group", "transactional_id")
)


class Authority:
    """A CA whose certificate is the file `self.file`."""

    def __init__(self, folder, name="test-ca"):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(name)
        signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / f"{name}.crt"
        self.file.write_bytes(
            self._sign(self._name, self._key, x509.BasicConstraints(True, None), signs)
        )

    def issue(self, name="server", host="127.0.0.1"):
        """A certificate and its key, in PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
        return self._sign(_named(name), key, hosts), key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def issue_into(self, folder, name="server"):
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in zip(("tls.crt", "tls.key"), self.issue(name), strict=True):
            (folder / file).write_bytes(content)
        return folder

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _named(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def password_of(name):
    return f"pässword, of {name}=:"


def user(name, rules=EVERYTHING, password=None):
    """`name` is `<namespace>.<user>`."""
    verifier = Verifier.of(password or password_of(name), name)
    return User(name, name.partition(".")[0], verifier, tuple(rules))


def try_login(wire, name, password=None):
    """Returns the two SaslAuthenticate answers. The client's half is kafka-python's."""
    client = ScramClient(name, password or password_of(name), MECHANISM)
    assert wire.call("SaslHandshake", 1, mechanism=MECHANISM).error_code == 0
    challenge = wire.call("SaslAuthenticate", 2, auth_bytes=client.first_message())
    client.process_server_first_message(challenge.auth_bytes)
    verdict = wire.call("SaslAuthenticate", 2, auth_bytes=client.final_message())
    if verdict.error_code == 0:
        client.process_server_final_message(verdict.auth_bytes)
    return challenge, verdict


def log_in(wire, name, password=None):
    assert try_login(wire, name, password)[1].error_code == 0
    return wire
